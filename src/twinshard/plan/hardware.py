"""The hardware of a job: what a GPU does in a second, and the links between GPUs."""

from dataclasses import dataclass
from typing import NamedTuple

from twinshard.plan.network import Cluster
from twinshard.plan.sizes import NVLINK_CHANNELS

# Fitted to published A100 runs by benchmarks/validate_published.py, and assumed for the other GPUs.
MATMUL_EFFICIENCY = 0.71
# Assumed.
_BANDWIDTH_EFFICIENCY = 0.8  # of memory, and of the links within a host
_PCIE_CHANNELS = 4


class KernelCost(NamedTuple):
    """Work for a device."""

    flops: float = 0
    moved_bytes: float = 0  # read or written
    num_kernels: float = 0


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of device, and the cluster that it stands in."""

    name: str
    memory_bytes: int
    peak_flops: float  # MFU is a share of this
    matmul_flops: float  # what matrix products achieve
    memory_bytes_per_second: float
    kernel_seconds: float = 3e-6
    interference: float = 0.1  # the share of a transfer's time that compute loses to it
    uses_gloo: bool = False  # which packs fewer parameters than NCCL
    num_channels: int = 0  # of each of NCCL's connections; 0 is a device without CUDA
    cluster: Cluster

    def seconds(self, effort: KernelCost) -> float:
        return (
            effort.flops / self.matmul_flops
            + effort.moved_bytes / self.memory_bytes_per_second
            + effort.num_kernels * self.kernel_seconds
        )


def _gpu(name: str, *, memory_gib: float, tflops: float, memory_gb_s: float, fabric_gb_s: float) -> Hardware:
    """From a data sheet: dense bf16, and one direction of NVLink or PCIe."""
    return Hardware(
        name=name,
        memory_bytes=int(memory_gib * 2**30),
        peak_flops=tflops * 1e12,
        matmul_flops=tflops * 1e12 * MATMUL_EFFICIENCY,
        memory_bytes_per_second=memory_gb_s * 1e9 * _BANDWIDTH_EFFICIENCY,
        num_channels=NVLINK_CHANNELS if fabric_gb_s > 64 else _PCIE_CHANNELS,
        cluster=Cluster(fabric_gbps=8 * fabric_gb_s * _BANDWIDTH_EFFICIENCY),
    )


GPUS = {
    gpu.name: gpu
    for gpu in (
        _gpu("a100-40gb", memory_gib=39.5, tflops=312, memory_gb_s=1555, fabric_gb_s=300),
        _gpu("a100", memory_gib=79, tflops=312, memory_gb_s=2039, fabric_gb_s=300),
        _gpu("h100", memory_gib=79, tflops=989, memory_gb_s=3350, fabric_gb_s=450),
        _gpu("h200", memory_gib=139, tflops=989, memory_gb_s=4800, fabric_gb_s=450),
        _gpu("b200", memory_gib=178, tflops=2250, memory_gb_s=7700, fabric_gb_s=900),
        _gpu("l40s", memory_gib=44, tflops=362, memory_gb_s=864, fabric_gb_s=32),
        _gpu("rtx4090", memory_gib=23.5, tflops=165, memory_gb_s=1008, fabric_gb_s=32),
    )
}
