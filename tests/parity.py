"""Small awkward models, and a comparison of sharded training with the same loop on an unsharded model."""

from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F

import twinshard
from tests.adversary import adversarial_streams
from tests.optimizers import local, optimizer_pair
from tests.pool import DEVICE
from twinshard.comm import links, transport
from twinshard.engine.runtime import linear
from twinshard.engine.runtime.hooks import state_of
from twinshard.plan import routes

VOCABULARY, WIDTH, DEPTH = 29, 10, 5


class Block(nn.Module):
    def __init__(self, hidden=19):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH, bias=False)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, case=None):
        super().__init__()
        case = case or Case()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(case.block() for _ in range(DEPTH))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        self.body, self.loss = case.body, case.loss

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens, step=0):
        return self.loss(self, self.norm(self.body(self, self.embed(tokens), step)), tokens.roll(1, 1))


class Case:
    """A model and a loop. Subclasses override what is awkward about theirs."""

    block = Block
    tolerance = 2e-5
    num_steps = 3

    def options(self, model):
        return {}

    def build(self):
        return Net(self)

    def body(self, net, x, step):
        for block in net.blocks:
            x = block(x)
        return x

    def loss(self, net, hidden, targets):
        return F.cross_entropy(net.head(hidden).flatten(0, 1).float(), targets.flatten())

    def tokens(self, length=6):
        return torch.randint(VOCABULARY, (2, length), generator=self.data).to(DEVICE)

    def backward(self, model, step):
        loss = model(self.tokens(), step)
        loss.backward()
        return loss

    def update(self, model, optimizer, step):
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)

    def __deepcopy__(self, memo):
        return self


def tokens(length=6):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(VOCABULARY, (2, length), generator=generator).to(DEVICE)


def sharded(case=None, **options):
    torch.manual_seed(0)
    return twinshard.shard((case or Case()).build(), **options)


def engine_of(model):
    return state_of(model).engine


def no_sync(model, active=True):
    return model.no_sync() if active and hasattr(model, "no_sync") else nullcontext()


def whole(tensor):
    if isinstance(tensor, DTensor):
        tensor = tensor.detach().to(DEVICE).full_tensor()
    return tensor.detach().clone()


def wholes(tensors):
    """`whole` of each value. Shards of rows travel in one collective, which is many times quicker than one for each."""
    rows = {name: t for name, t in tensors.items() if isinstance(t, DTensor) and t.placements == (Shard(0),)}
    found = {name: None if t is None else whole(t) for name, t in tensors.items() if name not in rows}
    if rows:
        (mesh,) = {tensor.device_mesh for tensor in rows.values()}
        padded = []
        for tensor in rows.values():
            own, num_rows = local(tensor).to(DEVICE), -(-len(tensor) // mesh.size())
            assert len(own) == len(range(len(tensor))[num_rows * mesh.get_local_rank() :][:num_rows])
            padded.append(torch.cat([own, own.new_zeros(num_rows - len(own), *tensor.shape[1:])]))
        sent = torch.cat([part.flatten().double() for part in padded])
        dist.all_gather(received := [torch.empty_like(sent) for _ in range(mesh.size())], sent, mesh.get_group())
        columns = torch.stack(received).split([part.numel() for part in padded], dim=1)
        for (name, tensor), part in zip(rows.items(), columns, strict=True):
            found[name] = part.flatten()[: tensor.numel()].view(tensor.shape).to(tensor.dtype)
    return {name: found[name] for name in tensors}


def drop_in(model, **options):
    for layers in [module for module in model.modules() if isinstance(module, nn.ModuleList)][::-1]:
        for layer in layers:
            twinshard.fully_shard(layer, **options)
    return twinshard.fully_shard(model, **options)


def as_if_large():
    """Send small models down the paths of large ones: messages of their own, parts, and in-place gradients."""
    stack = ExitStack()
    stack.enter_context(mock.patch.object(linear, "DIRECT_FROM_NUMEL", 1))
    stack.enter_context(mock.patch.object(routes, "_PACK_BELOW_BYTES", {"paired": 100, "collective": 100}))
    stack.enter_context(mock.patch.object(routes, "_ALWAYS_PACK_BELOW_BYTES", 100))
    return stack


def over(link):
    """Choose how CPU ranks exchange bytes. `collectives` is the code that NCCL runs, here on Gloo's collectives."""
    if link == "collectives":
        return mock.patch.object(transport, "link_type", lambda *_: links.Link)
    return mock.patch.object(transport, "can_share", lambda *_: False) if link == "sockets" else nullcontext()


def average_gradients(model, group=None):
    """What data parallelism means: a gradient that no rank has stays None."""
    parameters = list(model.parameters())
    users = torch.tensor([float(parameter.grad is not None) for parameter in parameters], device=DEVICE)
    dist.all_reduce(users, group=group)
    used = [parameter for parameter, count in zip(parameters, users, strict=True) if count]
    if used:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in used]
        flat = torch.cat([grad.double().flatten() for grad in grads])
        dist.all_reduce(flat, group=group)
        for parameter, part in zip(used, flat.split([p.numel() for p in used]), strict=True):
            parameter.grad = (part / dist.get_world_size(group)).view_as(parameter).to(parameter.dtype)


def train(case, wrap, group, make_optimizer):
    """Return the losses, the gradients of each step, and the final state. Without `wrap` nothing is sharded."""
    torch.manual_seed(0)
    case.data = torch.Generator().manual_seed(100 + dist.get_rank(group))
    case.wrap = wrap or (lambda model: model.to(DEVICE))
    model = case.wrap(case.build())
    optimizer = make_optimizer(model.parameters())
    seen = {}
    for step in range(case.num_steps):
        torch.manual_seed(step)
        seen[f"loss {step}"] = whole(case.backward(model, step))
        if wrap is None:
            average_gradients(model, group)
        seen |= wholes({f"gradient {step} of {name}": parameter.grad for name, parameter in model.named_parameters()})
        case.update(model, optimizer, step)
    return seen | {name: whole(value) for name, value in model.state_dict().items()}


def assert_parity(case, wrap=None, *, large=True, seed=0, group=None, optimizer="stock", **options):
    ours, theirs = optimizer_pair(optimizer)
    expected = train(case, None, group, theirs)
    wrap = wrap or (lambda model: twinshard.shard(model, **case.options(model) | options))
    with adversarial_streams(seed), as_if_large() if large else nullcontext():
        actual = train(case, wrap, group, ours)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (value is None) == (actual[name] is None), f"{name} is None on one side only"
        if value is not None:
            torch.testing.assert_close(
                actual[name].to(value),
                value,
                rtol=case.tolerance,
                atol=case.tolerance,
                msg=lambda text, name=name: f"{name}: {text}",
            )
