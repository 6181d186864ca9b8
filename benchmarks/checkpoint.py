"""Time `twinshard.save` and `load` against the stock torch.distributed.checkpoint, on one model with AdamW.

    torchrun --standalone --nproc-per-node 2 benchmarks/checkpoint.py [--width 768] [--layers 12] [--folder DIR]

The stock side gets its best case: the faster of one and two writer threads, state dicts made by a warm
optimizer, and for `async_save` a cached plan and, on a GPU, cached buffers. Both sides sync their files.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import LlamaConfig, LlamaForCausalLM

import twinshard


def build(width, num_layers):
    shape = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_attention_heads": width // 64}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=16384, num_hidden_layers=num_layers, **shape))
    optimizer = torch.optim.AdamW(twinshard.shard(model).parameters(), fused=True)
    for param in model.parameters():
        param.grad = param.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def stock_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def stock_save(path, model, optimizer, num_threads):
    dcp.save(stock_state(model, optimizer), storage_writer=dcp.FileSystemWriter(path, thread_count=num_threads))


def stock_load(path, model, optimizer):
    dcp.load(state := stock_state(model, optimizer), checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def copy_to_host(model, optimizer):
    states = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    return [tensor.detach().to_local().to("cpu", copy=True) for tensor in (*model.parameters(), *states)]


def forget_cached_pages(path):
    for file in path.iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    args = parser.parse_args()
    state = build(args.width, args.layers)
    root, group = args.folder / "twinshard-checkpoint-benchmark", dist.new_group(backend="gloo")
    stager = dcp.FileSystemWriter(root, cache_staged_state_dict=torch.cuda.is_available())
    seconds = defaultdict(list)

    def timed(name, action):
        dist.barrier(group)
        start = time.perf_counter()
        result = action()
        seconds[name].append(time.perf_counter() - start)
        return result

    def stock_background():
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        return dcp.async_save(stock_state(*state), storage_writer=stager, planner=planner, process_group=group)

    def clear():
        dist.barrier(group)
        if dist.get_rank() == 0:
            shutil.rmtree(root)
            os.sync()
        dist.barrier(group)

    # Each kind of work has a phase of its own, because a write's speed depends on what ran just before it.
    saves = {
        "": twinshard.save,
        "stock ": partial(stock_save, num_threads=1),
        "threaded ": partial(stock_save, num_threads=2),
    }
    for side in [*saves] * args.rounds:
        timed(side + "save", partial(saves[side], root, *state))
        clear()

    loads = {"": (twinshard.load, root / "ours"), "stock ": (stock_load, root / "stock")}
    for side, (_, path) in loads.items():
        saves[side](path, *state)
    size_bytes = sum(file.stat().st_size for file in (root / "ours").iterdir())
    for side, (load, path) in [*loads.items()] * args.rounds:
        forget_cached_pages(path)
        timed(side + "load, from disk", partial(load, path, *state))
        timed(side + "load, cached", partial(load, path, *state))
    clear()

    starts = {"": partial(twinshard.save, root, *state, wait=False), "stock ": stock_background}
    for side, start in [*starts.items()] * args.rounds:
        copy_to_host(*state)  # the first touch of fresh memory would be charged to whichever came next
        timed("copy", partial(copy_to_host, *state))
        handle = timed(side + "stall", start)
        handle.result() if side else handle.wait()
        clear()

    if dist.get_rank() == 0:
        median = {name: statistics.median(values) for name, values in seconds.items()}
        median["stock save"] = min(median["stock save"], median["threaded save"])
        print(f"{size_bytes / 2**30:.2f} GiB on {dist.get_world_size()} ranks, medians of {args.rounds} rounds")
        for name in ("save", "load, from disk", "load, cached", "stall"):
            ours, stock = median[name], median[f"stock {name}"]
            print(f"{name:16} twinshard {ours:6.3f} s   stock {stock:6.3f} s   ratio {ours / stock:.2f}")
        print(f"A bare copy to host memory takes {median['copy']:.3f} s.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
