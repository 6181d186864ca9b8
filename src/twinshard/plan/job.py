"""The options that describe a training job to `twinshard plan` and `twinshard bench`."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args

from twinshard.errors import TwinshardError
from twinshard.fields import COUNT, PATH, POSITIVE, RANKS, REQUIRED, SIZE, TEXT, TOKENS, Reader, one_of, option, whole
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.hardware import GPUS, MATMUL_EFFICIENCY
from twinshard.plan.network import Cluster
from twinshard.plan.routes import RouteName
from twinshard.plan.shapes import SHAPES

_MAX_MICRO_BATCH_TOKENS = 2**24
_BLOCKS = Reader(lambda text: text if text == "all" else COUNT(text), str, "a number of blocks or 'all'", "N")


@dataclass(frozen=True, kw_only=True)
class BlockCounts:
    """A plan by hand. Blocks count from the first, and the host-local ones follow the resident ones."""

    num_recomputed: int = 0
    num_resident: int = 0
    num_host_local: int = 0

    def plan(self, num_blocks: int) -> Plan:
        kept: list[Any] = ["resident"] * self.num_resident + ["host-local"] * self.num_host_local
        kept += ["regather"] * num_blocks
        recompute: list[Any] = ["all"] * self.num_recomputed + ["nothing"] * num_blocks
        return Plan(tuple(map(BlockPlan, recompute[:num_blocks], kept)))


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """The options that mean the same to both commands."""

    tokens: int | None = option(None, TOKENS, "in a sequence; default: 2048, or 256 racing on CPUs", heading="the step")
    sequences: int = option(1, SIZE, "in one rank's micro-batch")
    accumulate: int = option(1, whole(1, 4096), "micro-batches in a step")

    recompute: int | str | None = option(None, _BLOCKS, "recompute activations", heading="by hand: blocks, or 'all'")
    resident: int | str | None = option(None, _BLOCKS, "keep their weights unsharded")
    host_local: int | str | None = option(None, _BLOCKS, "keep the weights of this many more within the host")

    route: RouteName | None = option(None, one_of(*get_args(RouteName)), "default: auto", heading="options of shard")
    reduce_dtype: str | None = option(None, one_of("bfloat16"), "the hosts' partial sums travel in it")
    gather_dtype: str | None = option(None, one_of("float8_e4m3fn"), "the blocks' matrices travel in it")
    memory_budget: str | None = option(None, TEXT, "a size such as 70GiB, a fraction, or auto, which `plan` assumes")

    ranks_per_host: int | None = option(None, RANKS, "default: 8, or as launched", heading="the modelled network")
    host_gbps: float | None = option(None, POSITIVE, f"Gbit/s for a whole host; default: {Cluster.host_gbps:g}")
    host_us: float | None = option(None, POSITIVE, f"microseconds a hop; default: {Cluster.host_us:g}")
    fabric_gbps: float | None = option(None, POSITIVE, "one GPU's link within a host; default: 0.8 of its best")
    fabric_us: float | None = option(None, POSITIVE, f"a hop within a host; default: {Cluster.fabric_us:g}")

    def __post_init__(self) -> None:
        if self.sequences * (self.tokens or 2048) > _MAX_MICRO_BATCH_TOKENS:
            raise TwinshardError(f"--sequences times --tokens is limited to {_MAX_MICRO_BATCH_TOKENS:,}. Lower one.")

    @property
    def is_by_hand(self) -> bool:
        return (self.recompute, self.resident, self.host_local) != (None, None, None)

    def block_counts(self, num_blocks: int) -> BlockCounts:
        def count(flag: str, choice: int | str | None, most: int) -> int:
            if (number := most if choice == "all" else int(choice or 0)) > most:
                raise TwinshardError(f"{flag} is {choice}, but only {most} blocks are available. Pass 'all'.")
            return number

        return BlockCounts(
            num_recomputed=count("--recompute", self.recompute, num_blocks),
            num_resident=(num_resident := count("--resident", self.resident, num_blocks)),
            num_host_local=count("--host-local", self.host_local, num_blocks - num_resident),
        )

    def cluster(self, defaults: Cluster) -> Cluster:
        return replace(defaults, **{f.name: value for f in fields(Cluster) if (value := getattr(self, f.name))})


@dataclass(frozen=True, kw_only=True)
class PlanConfig(JobConfig):
    """Predict the memory and step time of a job, without a GPU or weights."""

    model: str = option(REQUIRED, TEXT, f"{', '.join(SHAPES)}, or a transformers config, folder or hub name")
    gpus: int = option(8, RANKS, "in all", heading="the job")
    gpu: str = option("h100", one_of(*GPUS), "the card")
    tflops: float | None = option(None, POSITIVE, f"in matrix products; default: {MATMUL_EFFICIENCY} of the peak")
    replicas: int = option(1, RANKS, "of a (replicate, shard) mesh, as in HSDP")
    whole_logits: bool = option(False, None, "the model's stock loss, rather than the chunked one")
    plan: Path | None = option(None, PATH, "by hand: a saved plan")

    picture: Path | None = option(None, PATH, "the streams and memory: .png, .svg or .pdf", heading="files to write")
    trace: Path | None = option(None, PATH, "the same as JSON, for ui.perfetto.dev")
    save_plan: Path | None = option(None, PATH, "for shard(model, plan=FILE)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plan and self.is_by_hand:
            raise TwinshardError("--plan and the counts of blocks are two ways to give one plan. Pass only one.")
        if self.picture and self.picture.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise TwinshardError(f"--picture cannot be {str(self.picture)!r}. End its name in .png, .svg or .pdf.")
