"""From the options of `twinshard plan` to its forecast and its files."""

from dataclasses import replace

import torch

from twinshard.errors import BudgetError, TwinshardError
from twinshard.hf.loss import chunked_loss
from twinshard.plan.choices import Plan
from twinshard.plan.hardware import GPUS
from twinshard.plan.job import PlanConfig
from twinshard.plan.planner import choose_plan, leanest_plan
from twinshard.plan.sizes import parse_budget
from twinshard.plan.workload import Workload
from twinshard.tuning.configs import find_shape
from twinshard.tuning.dry_run import Batch, profile
from twinshard.tuning.estimate import estimate
from twinshard.tuning.forecast import Forecast
from twinshard.tuning.timeline import write_picture, write_trace
from twinshard.tuning.traffic import Sharding


def predict(config: PlanConfig) -> tuple[Forecast, BudgetError | None]:
    """Return the forecast, and why the job does not fit if it does not. The forecast is then of the leanest plan."""
    gpu = GPUS[config.gpu]
    matmul_flops = config.tflops * 1e12 if config.tflops else gpu.matmul_flops
    hardware = replace(gpu, cluster=config.cluster(gpu.cluster), matmul_flops=matmul_flops)
    budget_bytes = parse_budget(config.memory_budget or "auto", device_bytes=hardware.memory_bytes)
    if budget_bytes > hardware.memory_bytes:
        raise TwinshardError(f"--memory-budget {config.memory_budget} is more than one {hardware.name} has. Lower it.")
    sharding = Sharding(
        num_ranks=config.gpus,
        num_replicas=config.replicas,
        route=config.route or "auto",
        reduce_dtype=getattr(torch, config.reduce_dtype) if config.reduce_dtype else None,
        gather_dtype=getattr(torch, config.gather_dtype) if config.gather_dtype else None,
    )
    loss = None if config.whole_logits else chunked_loss
    batch = Batch(seq_len=config.tokens or 2048, num_rows=config.sequences, chunked_loss=loss)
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
    return forecast, None if forecast.fits else refusal


def write_files(forecast: Forecast, config: PlanConfig) -> None:
    """Write the picture, the trace and the plan that `config` asks for. A plan that does not fit is not saved."""
    try:
        if config.picture:
            write_picture(forecast, config.picture)
        if config.trace:
            write_trace(forecast, config.trace)
        if config.save_plan and forecast.fits:
            forecast.plan.save(config.save_plan)
    except OSError as error:
        raise TwinshardError(f"cannot write {error.filename!r}: {error.strerror}. Choose another path.") from None


def _by_hand(config: PlanConfig, workload: Workload) -> Plan | None:
    if not (config.plan or config.is_by_hand):
        return None
    num_blocks = len(workload.blocks)
    plan = Plan.load(config.plan) if config.plan else config.block_counts(num_blocks).plan(num_blocks)
    if len(plan.blocks) != num_blocks:
        raise TwinshardError(f"that plan has {len(plan.blocks)} blocks and the model {num_blocks}. Make a new one.")
    if workload.ranks_per_host == 1 and any(block.weights == "host-local" for block in plan.blocks):
        raise TwinshardError("host-local copies need the two-level route over several hosts. Leave them out.")
    return plan
