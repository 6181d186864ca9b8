"""Small models and comparisons that the checkpoint tests share."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import twinshard
from tests.pool import DEVICE


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 1), nn.Linear(1, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Has a tied weight, uneven shards, ranks without rows, a frozen weight and a buffer."""

    def __init__(self, seed=0, *, width=5, depth=2, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 11, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.blocks[0].norm.bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(width))

    def forward(self, tokens):
        x = self.embed(tokens) + self.shift
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def sharded(model, how="twinshard", mesh_shape=None):
    mesh = mesh_shape and init_device_mesh(DEVICE, mesh_shape, mesh_dim_names=("replicate", "shard"))
    if how == "twinshard":
        return twinshard.shard(model, mesh=mesh)
    if how == "fsdp2":
        mesh = mesh or init_device_mesh(DEVICE, (dist.get_world_size(),))
        for block in model.blocks if isinstance(model, Net) else model.model.layers:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    return model


def adamw(model):
    matrices = [param for param in model.parameters() if param.ndim == 2]
    others = [param for param in model.parameters() if param.ndim != 2]
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.0}], lr=0.01)


def train(model, optimizer, steps):
    """Every rank sees the same batch, so that any world size takes the same steps."""
    for step in steps:
        tokens = torch.randint(11, (3, 4), generator=torch.Generator().manual_seed(step)).to(model.shift.device)
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(seed=0, how="twinshard", *, make_optimizer=adamw, mesh_shape=None, **options):
    model = sharded(Net(seed, **options), how, mesh_shape)
    optimizer = make_optimizer(model)
    train(model, optimizer, range(2))
    return model, optimizer


def whole(value):
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.tolist() if isinstance(value, torch.Tensor) else value


def contents(model, optimizer=None):
    """Return all state as plain lists, to compare exactly and to send between processes."""
    result = {name: whole(value) for name, value in model.state_dict().items()}
    if optimizer is not None:
        for name, param in model.named_parameters():
            result.update({(name, key): whole(value) for key, value in sorted(optimizer.state.get(param, {}).items())})
        result["settings"] = [{**group, "params": None} for group in optimizer.param_groups]
    return result
