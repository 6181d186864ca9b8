"""What the two lossy options cost: `reduce_dtype` between 32 hosts, and `gather_dtype` on a loss curve.

    python benchmarks/precision.py

Both use a small Llama on the bytes of the Python language reference. The curves are real runs on two ranks. The sums
take 256 real bf16 gradients of that model, and add them up in one process as 32 hosts of 8 ranks would.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import twinshard
from twinshard.api import start_ranks
from twinshard.launch import launch
from twinshard.plan.shapes import llama

TEXT = torch.tensor(list("\n".join(topics.values()).encode()))
ROWS = TEXT[: len(TEXT) // 64 * 64].view(-1, 64)[torch.randperm(len(TEXT) // 64, generator=torch.Generator())]
HELD_OUT, TRAINING = ROWS[:128], ROWS[128:]
NUM_HOSTS, RANKS_PER_HOST, NUM_POINTS = 32, 8, 4


def new_model(seed=0):
    torch.manual_seed(seed)
    shape = llama(layers=4, hidden=128, intermediate=384, heads=4, key_value_heads=4, vocab=256)
    return LlamaForCausalLM(LlamaConfig(**shape, use_cache=False))


def loss_of(model, rows):
    return model(input_ids=rows.to(model.device), labels=rows.to(model.device)).loss


def curve(model, num_steps):
    """The validation loss at a few points of a run."""
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, num_steps, pct_start=0.05, cycle_momentum=False)
    data, points = torch.Generator().manual_seed(dist.get_rank()), []
    for step in range(1, num_steps + 1):
        loss_of(model, TRAINING[torch.randint(len(TRAINING), (8,), generator=data)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (num_steps // NUM_POINTS) == 0:
            with torch.no_grad():
                points.append(loss_of(model, HELD_OUT).item())
    return points


def curves(num_steps):
    start_ranks()
    runs = {"fp8 gathers": (0, torch.float8_e4m3fn), "exact, another seed": (1, None), "exact": (0, None)}
    points = {}
    for name, (seed, dtype) in runs.items():
        model = twinshard.shard(new_model(seed), gather_dtype=dtype)
        points[name] = curve(model, num_steps)
    return points, {name: value.full_tensor().cpu().numpy() for name, value in model.state_dict().items()}


def sum_errors(model):
    """Each rounding's relative error in the sum over all ranks, against fp64."""

    def gradient(model, row):
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss_of(model, row), model.parameters())])

    narrow, totals = copy.deepcopy(model).bfloat16(), dict.fromkeys(["fp32", "bf16", "wide", "rounded", "exact"], 0)
    for rows in TRAINING[: NUM_HOSTS * RANKS_PER_HOST].view(NUM_HOSTS, RANKS_PER_HOST, 1, -1):
        computed, wide = (torch.stack([gradient(each, row) for row in rows]) for each in (narrow, model))
        partial = computed.sum(0, dtype=torch.float32)
        parts = {"fp32": partial, "bf16": partial.bfloat16().float(), "exact": computed.double().sum(0)}
        parts |= {"wide": wide.double().sum(0), "rounded": wide.bfloat16().double().sum(0)}
        totals = {name: totals[name] + part for name, part in parts.items()}
    pairs = {
        "fp32 partial sums (default)": ("fp32", "exact"),
        "bf16 partial sums (reduce_dtype)": ("bf16", "exact"),
        "one rounding of each rank's gradient to bf16": ("rounded", "wide"),
        "computing the gradients in bf16": ("exact", "wide"),
    }
    return {name: ((totals[a] - totals[b]).norm() / totals[b].norm()).item() for name, (a, b) in pairs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    num_steps = parser.parse_args().steps
    points, weights = launch(curves, num_steps, num_ranks=2)
    print(f"Validation loss, every {num_steps // NUM_POINTS} steps")
    for name, losses in points.items():
        print(f"  {name:22}{'  '.join(f'{loss:.3f}' for loss in losses)}")
    untrained, model = new_model(), new_model()
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})
    print(f"Relative error of the sum over {NUM_HOSTS} hosts of {RANKS_PER_HOST} ranks, before and after training")
    before, after = sum_errors(untrained), sum_errors(model)
    for name in before:
        print(f"  {name:46}{before[name]:.1e}  {after[name]:.1e}")


if __name__ == "__main__":
    main()
