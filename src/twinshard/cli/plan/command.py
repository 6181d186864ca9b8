"""From the options of `twinshard plan` to its report and its files."""

import argparse
from dataclasses import replace

import torch

from twinshard.bench.contenders import Settings
from twinshard.bench.models import find_shape
from twinshard.errors import BudgetError, TwinshardError, printable
from twinshard.plan.choices import Plan
from twinshard.plan.hardware import GPUS, Hardware
from twinshard.plan.planner import choose_plan, leanest_plan
from twinshard.plan.sizes import parse_budget
from twinshard.plan.workload import Workload
from twinshard.tuning.dry_run import Batch, profile
from twinshard.tuning.estimate import estimate
from twinshard.tuning.forecast import Forecast
from twinshard.tuning.timeline import write_picture, write_trace
from twinshard.tuning.traffic import Sharding


def run(config: argparse.Namespace) -> None:
    hardware = _hardware(config)
    budget_bytes = parse_budget(config.memory_budget, device_bytes=hardware.memory_bytes)
    if budget_bytes > hardware.memory_bytes:
        raise TwinshardError(f"--memory-budget {config.memory_budget} is more than one {hardware.name} has. Lower it.")
    sharding = Sharding(
        num_ranks=config.gpus,
        num_replicas=config.replicas,
        route=config.route,
        reduce_dtype=config.reduce_dtype and getattr(torch, config.reduce_dtype),
        gather_dtype=config.gather_dtype and getattr(torch, config.gather_dtype),
    )
    batch = Batch(seq_len=config.tokens, num_rows=config.sequences, chunked_loss=not config.whole_logits)
    model = profile(find_shape(config.model), batch)
    workload = estimate(model, hardware, sharding, num_micro_batches=config.accumulate)

    refusal = BudgetError("That plan does not fit. Leave it out, and the fastest that does is chosen.")
    try:
        plan = _by_hand(config, workload) or choose_plan(workload, budget_bytes)
    except BudgetError as error:
        plan, refusal = leanest_plan(len(workload.blocks)), error
    forecast = Forecast(
        name=config.model,
        profile=model,
        hardware=hardware,
        sharding=sharding,
        workload=workload,
        plan=plan,
        budget_bytes=budget_bytes,
    )
    print(printable(str(forecast)))
    try:
        if config.picture:
            write_picture(forecast, config.picture)
        if config.trace:
            write_trace(forecast, config.trace)
        if config.save_plan and forecast.fits:
            plan.save(config.save_plan)
    except OSError as error:
        raise TwinshardError(f"cannot write {error.filename!r}: {error.strerror}. Choose another path.") from None
    if not forecast.fits:
        raise refusal


def _hardware(config: argparse.Namespace) -> Hardware:
    gpu = GPUS[config.gpu]
    names = ("ranks_per_host", "host_gbps", "host_us", "fabric_gbps")
    cluster = replace(gpu.cluster, **{name: getattr(config, name) for name in names if getattr(config, name)})
    return replace(gpu, cluster=cluster, matmul_flops=config.tflops * 1e12 if config.tflops else gpu.matmul_flops)


def _by_hand(config: argparse.Namespace, workload: Workload) -> Plan | None:
    num_blocks, counts = len(workload.blocks), (config.recompute, config.resident, config.host_local)
    recomputed, resident, host_local = (count or 0 for count in counts)
    if config.plan:
        plan = Plan.load(config.plan)
    elif counts == (None, None, None):
        return None
    else:
        plan = Settings(num_recomputed=recomputed, num_resident=resident, num_host_local=host_local).plan(num_blocks)
    if (num_planned := max(recomputed, resident + host_local, len(plan.blocks))) != num_blocks:
        raise TwinshardError(f"that plan has {num_planned} blocks and the model {num_blocks}. Give one for this model.")
    if workload.ranks_per_host == 1 and any(block.weights == "host-local" for block in plan.blocks):
        raise TwinshardError("host-local copies need the two-level route over several hosts. Leave them out.")
    return plan
