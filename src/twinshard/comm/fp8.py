"""The lossy form of an all-gather: one byte for each value, and an fp32 scale for each block of values."""

from collections.abc import Sequence

import torch

from twinshard.plan.layout import Layout, lay_out, round_up

BLOCK_NUMEL = 128
_FP8 = torch.float8_e4m3fn


def wire_layout(layout: Layout, dtypes: Sequence[torch.dtype], lossy: Sequence[bool], num_ranks: int) -> Layout:
    """The layout on the wire: each lossy chunk is one byte per element, then an fp32 scale per block."""
    if not any(lossy):
        return layout
    sizes = [
        _encoded_bytes(slot.chunk_bytes // dtype.itemsize) if is_lossy else slot.chunk_bytes
        for slot, dtype, is_lossy in zip(layout.slots, dtypes, lossy, strict=True)
    ]
    return lay_out(sizes, num_ranks, pack_below_bytes=float("inf"))


def rounded(shard: torch.Tensor) -> torch.Tensor:
    """The flat values that an fp8 all-gather makes of a shard."""
    encoded = torch.empty(_encoded_bytes(shard.numel()), dtype=torch.uint8, device=shard.device)
    encode(shard, encoded)
    return decode(encoded)[: shard.numel()]


def _encoded_bytes(numel: int) -> int:
    return round_up(numel, BLOCK_NUMEL) // BLOCK_NUMEL * (BLOCK_NUMEL + 4)


def encode(shard: torch.Tensor, encoded: torch.Tensor) -> None:
    codes, scales = _split(encoded)
    blocks = torch.zeros(codes.shape, dtype=torch.float32, device=codes.device)
    blocks.view(-1)[: shard.numel()].copy_(shard.reshape(-1), non_blocking=True)
    scales.copy_(blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / torch.finfo(_FP8).max)
    codes.copy_(blocks / scales)


def decode(encoded: torch.Tensor) -> torch.Tensor:
    codes, scales = _split(encoded)
    return codes.float().mul_(scales).flatten(-2)


def _split(encoded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    num_blocks = encoded.shape[-1] // (BLOCK_NUMEL + 4)
    codes, scales = encoded.split([num_blocks * BLOCK_NUMEL, num_blocks * 4], -1)
    return codes.view(_FP8).unflatten(-1, (num_blocks, BLOCK_NUMEL)), scales.view(torch.float32).unsqueeze(-1)
