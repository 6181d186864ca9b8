"""What each technique adds on Yandex's Llama 3 70B row: 256 A100s, 2,048 tokens on each. All of it is simulated.

    python benchmarks/techniques.py

The hardware constants are those that validate_published.py fits to all rows, which are the a100 preset's.
"""

from dataclasses import replace

import torch
from validate_published import ROWS, as_published, profile_of

from twinshard.hf.loss import chunked_loss
from twinshard.plan.hardware import GPUS
from twinshard.plan.planner import choose_plan
from twinshard.plan.simulator import simulate
from twinshard.plan.sizes import parse_budget
from twinshard.tuning.estimate import estimate
from twinshard.tuning.traffic import Sharding

ROW, A100 = ROWS[-1], GPUS["a100"]
BF16 = {"reduce_dtype": torch.bfloat16}
FP8 = {"gather_dtype": torch.float8_e4m3fn, **BF16}


def workload_of(hardware=A100, **options):
    model = profile_of(ROW["model"], int(ROW["tokens_per_gpu"]), chunked_loss=chunked_loss)
    return estimate(model, hardware, Sharding(num_ranks=int(ROW["gpus"]), **options))


def planned(workload):
    return workload, choose_plan(workload, parse_budget("auto", device_bytes=A100.memory_bytes))


def with_links(**changes):
    return replace(A100, cluster=replace(A100.cluster, **changes))


def cases():
    published, plan = as_published(ROW, A100)
    yield f"YaFSDP's settings (published: {ROW['yafsdp_seconds']} s)", published, plan
    yield "twinshard, also recomputing 20 blocks", workload_of(), plan
    yield "+ the planner, without host-local copies", *planned(replace(workload_of(), ranks_per_host=1))
    yield '+ host-local copies: `memory_budget="auto"`', *planned(workload_of())
    yield "+ bf16 partial sums: `reduce_dtype`", *planned(workload_of(**BF16))
    yield "+ fp8 gathers: `gather_dtype`, lossy", *planned(workload_of(**FP8))
    yield "+ 4 replicas of 64 ranks", *planned(workload_of(num_replicas=4, **FP8))
    quick = with_links(host_us=10)
    yield "What if: bf16 and fp8, with hops of 10 us", *planned(workload_of(quick, **FP8))
    yield "... and transfers that never slow compute", *planned(workload_of(replace(quick, interference=0), **FP8))
    alone = workload_of()
    times = dict.fromkeys(("gather_seconds", "local_reduce_seconds", "regather_seconds", "reduce_seconds"), 0.0)
    yield (
        "... and no transfers at all",
        *planned(replace(alone, groups=tuple(replace(u, **times) for u in alone.groups))),
    )


def main():
    print("| simulated | step | speed-up | waiting | peak |\n| --- | --: | --: | --: | --: |")
    first = None
    for name, workload, plan in cases():
        result = simulate(workload, plan)
        first = first or result.seconds
        print(
            f"| {name} | {result.seconds:.2f} s | {first / result.seconds:.2f}x | {result.wait_seconds:.2f} s "
            f"| {result.peak_bytes / 2**30:.0f} GiB |"
        )


if __name__ == "__main__":
    main()
