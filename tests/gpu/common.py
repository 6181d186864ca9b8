"""A small Llama, trained sharded and then alone on the data of all ranks, with the stock optimizers that GPUs run."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import twinshard
from tests import pool
from tests.adversary import late_comparisons
from tests.integrations import common
from tests.optimizers import optimizer_pair
from tests.parity import no_sync, over, wholes

ON_GPU = pool.DEVICE == "cuda"
SIZES = sorted({1, 2, 4, max(torch.cuda.device_count(), 1) if ON_GPU else 1})
OPTIMIZERS = ("foreach", "fused")
NUM_BLOCKS = 3  # one more than the gather buffers


def run(size, function, *args, **options):
    """`pool.run`, where CPU ranks take the link that NCCL uses, and answer comparisons as late as a GPU may."""
    return pool.run(size, _as_on_a_gpu, function, *args, **options)


def _as_on_a_gpu(function, *args):
    if ON_GPU:
        return function(*args)
    with over("collectives"), late_comparisons():
        return function(*args)


def has_two_hosts(size):
    return size >= 4 and size % 2 == 0


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not checked without {' and '.join(missing)}")


def llama(hidden=32, **config):
    return common.llama(layers=NUM_BLOCKS, hidden=hidden, **{"tied": False} | config)


def weights(model):
    return {name.replace("._orig_mod", ""): value for name, value in wholes(dict(model.named_parameters())).items()}


def train(model, optimizer, steps=3, *, micro_batches=1, scaler=None, clip=True):
    """Return this rank's losses. Every step takes the same data, so that a stale weight shows as a loss that stays.

    An unsharded model takes the batches of all ranks, and so gets their mean gradient.
    """
    is_sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    ranks = [dist.get_rank()] if is_sharded else range(dist.get_world_size())
    scaler, losses = scaler or torch.amp.GradScaler(pool.DEVICE, enabled=False), []
    for _ in range(steps):
        for number in range(micro_batches):
            for rank in ranks:
                with no_sync(model, number < micro_batches - 1):
                    loss = model(**common.batch(number, rank)).loss
                    scaler.scale(loss / micro_batches / len(ranks)).backward()
                if rank == dist.get_rank():
                    losses.append(loss.detach())
        scaler.unscale_(optimizer)
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.stack(losses).float()


def update_error(start, ours, theirs):
    """The distance between two sets of weights, as a share of the way that `theirs` came from `start`."""
    assert start.keys() == ours.keys() == theirs.keys()
    start, ours, theirs = (
        torch.cat([each[name].flatten().double() for name in start]) for each in (start, ours, theirs)
    )
    return ((ours - theirs).norm() / (theirs - start).norm()).item()


def assert_trains_alike(
    wrap=twinshard.shard, *, build=llama, tolerance=1e-4, steps=3, micro_batches=1, scale=False, clip=True, **options
):
    """Compare with the unsharded fp32 model, once with each optimizer, and return the last sharded model."""
    reference, loop = build(), {"steps": steps, "micro_batches": micro_batches, "clip": clip}
    start = weights(reference)
    expected = train(reference, optimizer_pair(OPTIMIZERS[0])[1](reference.parameters()), **loop)
    fall = (expected[0] - expected[-micro_batches]).item()
    assert fall > 0.1, "the unsharded model learns too little to compare with"
    for name in OPTIMIZERS:
        model = wrap(build(), **options)
        scaler = torch.amp.GradScaler(pool.DEVICE, init_scale=256.0, enabled=scale)
        losses = train(model, optimizer_pair(name)[0](model.parameters()), scaler=scaler, **loop)
        assert (losses - expected).abs().max() < tolerance * fall, f"{name}: {losses}, unsharded {expected}"
        error = update_error(start, weights(model), weights(reference))
        assert error < tolerance, f"{name}: the update is off by {error:.1e}"
    return model
