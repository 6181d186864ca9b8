"""twinshard beside tuned FSDP2, on models and loops that it was not tuned for.

    python benchmarks/wide.py                 # the whole table
    python benchmarks/wide.py moe lora --toy  # some cells, at a size that only shows that they run

The contenders live in the same processes and take turns, step by step. The exit status is 1 if their results differ.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from twinshard.api import start_ranks
from twinshard.bench import models
from twinshard.bench.contenders import BY_NAME, Contender, Settings
from twinshard.bench.gauges import release_memory, timed
from twinshard.bench.results import aligned
from twinshard.engine.params.blocks import find_blocks
from twinshard.launch import launch
from twinshard.plan.shapes import llama
from twinshard.tuning.models import blank

PEER = "fsdp2-tuned"
OURS = ("twinshard", "twinshard-fully-shard")
NUM_NEW_TOKENS = 4


@dataclass(frozen=True)
class Size:
    hidden: int = 512
    layers: int = 8
    vocab: int = 4096
    tokens: int = 128

    def shape(self):
        sizes = {"layers": self.layers, "hidden": self.hidden, "intermediate": 3 * self.hidden, "vocab": self.vocab}
        return llama(heads=8, key_value_heads=2, **sizes) | {"use_cache": False}


def plain(size, **changes):
    return models.causal_model(transformers.LlamaConfig(**size.shape() | changes))


def mixture_of_experts(size):
    experts = {"intermediate_size": size.hidden, "num_local_experts": 8, "num_experts_per_tok": 2}
    return models.causal_model(transformers.MixtralConfig(**size.shape() | experts))


def encoder_decoder(size):
    sizes = {"d_model": size.hidden, "d_ff": 4 * size.hidden, "d_kv": size.hidden // 8, "num_heads": 8}
    shape = transformers.T5Config(
        vocab_size=size.vocab, num_layers=size.layers // 2, decoder_start_token_id=0, use_cache=False, **sizes
    )
    return transformers.T5ForConditionalGeneration(shape)


def lora(size):
    import peft

    return peft.get_peft_model(plain(size), peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def compiled(size):
    model = plain(size)
    for block in find_blocks(model):
        block.compile()
    return model


def train(contender, tokens):
    return contender.step([{"input_ids": tokens, "labels": tokens}])[0]


def accumulate(contender, tokens):
    return contender.step([{"input_ids": part, "labels": part} for part in tokens.chunk(4, 1)])[0]


@torch.no_grad()
def evaluate(contender, tokens):
    return contender.model.eval()(input_ids=tokens, labels=tokens).loss


def generate(contender, tokens):
    length = {"min_new_tokens": NUM_NEW_TOKENS, "max_new_tokens": NUM_NEW_TOKENS}
    text = contender.model.eval().generate(tokens[:, :16], use_cache=True, pad_token_id=2, **length)
    return text[:, -NUM_NEW_TOKENS:].float().mean()


@dataclass(frozen=True)
class Cell:
    summary: str
    build: Callable = plain
    work: Callable = train
    size: Size = Size()
    num_ranks: int = 2
    num_warm_up: int = 2
    num_steps: int = 7
    is_resident: bool = False
    is_alone: bool = False  # it is too large for two contenders to exist at once
    times_set_up: bool = False


CELLS = {
    "plain": Cell("Llama"),
    "vocabulary": Cell(
        "150k vocabulary, tied", partial(plain, tie_word_embeddings=True), size=Size(vocab=151_936), num_steps=3
    ),
    "moe": Cell("Mixtral, 8 experts", mixture_of_experts, num_steps=5),
    "encoder-decoder": Cell("T5", encoder_decoder),
    "lora": Cell("LoRA on every linear layer", lora),
    "accumulation": Cell("4 micro-batches", work=accumulate, size=Size(tokens=256), num_steps=3),
    "evaluation": Cell("forward without gradients", work=evaluate),
    "generation": Cell(f"{NUM_NEW_TOKENS} tokens", work=generate),
    "generation-resident": Cell(f"{NUM_NEW_TOKENS} tokens, weights resident", work=generate, is_resident=True),
    "compiled": Cell("each block compiled", compiled),
    "start-up": Cell("sharding and the first step", num_warm_up=1, num_steps=3, times_set_up=True),
    "large": Cell(
        "ten times the race's Llama", size=Size(hidden=1536, layers=21), num_warm_up=1, num_steps=3, is_alone=True
    ),
    "1-rank": Cell("Llama", num_ranks=1, num_steps=21),
    "1-rank-longer": Cell("Llama, 1,024 tokens", size=Size(tokens=1024), num_ranks=1, num_steps=15),
    "3-ranks": Cell("Llama", num_ranks=3, num_steps=5),
    "4-ranks": Cell("Llama", num_ranks=4, num_steps=5),
}


def measure(cell, names, device):
    """Each contender's seconds and results, step by step."""
    settings = Settings(num_resident=cell.size.layers * cell.is_resident)

    def new_model():
        return blank(partial(cell.build, cell.size), device)

    def set_up_and_work(name, model, tokens):
        return cell.work(BY_NAME[name](model, settings, device), tokens)

    contenders = {} if cell.times_set_up else {name: BY_NAME[name](new_model(), settings, device) for name in names}
    steps = {name: [] for name in names}
    for step in range(cell.num_warm_up + cell.num_steps):
        for name in names if step % 2 else reversed(names):
            torch.manual_seed(step * cell.num_ranks + dist.get_rank())  # dropout's too
            tokens = torch.randint(3, 64, (1, cell.size.tokens)).to(device)
            if cell.times_set_up:
                work = partial(set_up_and_work, name, Contender(new_model(), Settings(), device).model, tokens)
            else:
                work = partial(cell.work, contenders[name], tokens)
            seconds, result = timed(work, device)
            steps[name].append((seconds, result.item()))
    return steps


def run_cells(cell_names, is_toy):
    device, rows = start_ranks(), {}
    for cell_name in cell_names:
        cell = CELLS[cell_name]
        if is_toy:
            cell = replace(cell, size=Size(64, 4, 131, 32), num_warm_up=1, num_steps=2)
        names = [*OURS, PEER, *["unsharded"] * (cell.num_ranks == 1)]
        steps = {}
        for together in [[name] for name in names] if cell.is_alone else [names]:
            steps |= measure(cell, together, device)
            release_memory(device)
        results = {name: torch.tensor([result for _, result in own]) for name, own in steps.items()}
        rows[cell_name] = {
            "num_parameters": sum(p.numel() for p in blank(partial(cell.build, cell.size), device).parameters()),
            "seconds": {name: statistics.median(s for s, _ in own[cell.num_warm_up :]) for name, own in steps.items()},
            "agree": all(torch.allclose(own, results[PEER], rtol=1e-4) for own in results.values()),
        }
        if dist.get_rank() == 0:
            print(f"{cell_name} is done", file=sys.stderr, flush=True)
    return rows


def show(rows):
    table = [["cell", "what", "parameters", "ranks", "tuned FSDP2, s", "shard", "fully_shard", "results"]]
    for name, row in rows.items():
        cell, seconds = CELLS[name], row["seconds"]
        sizes = [f"{row['num_parameters'] / 1e6:.0f}M", str(cell.num_ranks), f"{seconds[PEER]:.3f}"]
        speeds = [f"{seconds[PEER] / seconds[ours]:.2f}x" for ours in OURS]
        table.append([name, cell.summary, *sizes, *speeds, "equal" if row["agree"] else "DIFFER"])
    print("\n".join(aligned(table)))
    for cell_name, row in rows.items():
        if plain_seconds := row["seconds"].get("unsharded"):
            overheads = (f"{name} {row['seconds'][name] / plain_seconds - 1:+.1%}" for name in (*OURS, PEER))
            print(f"{cell_name}, time over the unsharded model: {', '.join(overheads)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cells", nargs="*", metavar="CELL", help=f"default: all of {', '.join(CELLS)}")
    parser.add_argument("--toy", action="store_true", help="tiny models and few steps")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    args = parser.parse_args()
    if unknown := set(args.cells) - set(CELLS):
        parser.error(f"no cell is named {unknown.pop()!r}. Choose from {', '.join(CELLS)}.")
    chosen, rows = args.cells or list(CELLS), {}
    for num_ranks in dict.fromkeys(CELLS[name].num_ranks for name in chosen):
        names = [name for name in chosen if CELLS[name].num_ranks == num_ranks]
        if 0 < torch.cuda.device_count() < num_ranks:
            print(f"too few GPUs for {', '.join(names)}", file=sys.stderr)
            continue
        rows |= launch(run_cells, names, args.toy, num_ranks=num_ranks)
    show(rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")
    return int(not all(row["agree"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
