"""Parameters and gradients read and write like those of the unsharded model."""

import copy
import functools
import io
import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.utils._foreach_utils import _has_foreach_support
from torch.utils._pytree import tree_map_only

import twinshard
from tests.pool import DEVICE, Pool, run
from twinshard.comm.agreement import Agreements
from twinshard.comm.health import watchdog

# In these, `w` is a matrix of 6 columns, `g` its gradient, `v` a vector and `b` one element, which leaves ranks empty.
# `plain` and `mask` have the shape of `w` and are the same on every rank. `x` is each rank's own.
READS = """
g.norm().item(); g.data.norm(2).item(); torch.norm(g, 1); g.norm(math.inf); g.norm(-math.inf); g.norm(0); g.norm("nuc")
torch.linalg.norm(g); torch.linalg.norm(g, 2); torch.linalg.vector_norm(g, 3); g.norm(dim=0); g.norm(2, 1, True)
float(w.sum()); w.mean().item(); w.abs().max().item(); w.min(); w.std(); w.var(0); w.median(); w.argmax(); w.max(1)
b.max(); b.mean(); b.norm(); b.grad.norm(math.inf); b.item(); float(b); bool(b); (b > 9).all(); w.sum(0); w.mean((0, 1))
bool(g.isnan().any()); bool((w == w.max()).any()); bool(torch.isfinite(g).all()); int((w > 0).sum()); w.count_nonzero()
w.tolist(); w.detach().cpu().numpy().tolist(); f"{g.norm():.4f}"; str(w.max().detach()); len(w); w.bfloat16().max()
w[7]; w[-2:]; w[:, 1]; w[3, 4].item(); w[[9, 0]]; w[mask]; w[w > 0]; list(w); w.T[0]; w.view(-1)[33]; w.flatten().norm()
w * plain; plain - w; w * v[:, None]; w / w.norm(); torch.where(mask, w, 0); torch.where(w > 0); 1 - w; w**2; ~(w > 0)
w @ w.T; x @ w.T; (w * x[0]).sum(1); F.linear(x, w, v); F.embedding(rows, w); F.normalize(w); w.topk(2, 0); w.diag()
torch.equal(w, w); torch.equal(w, plain); torch.allclose(w, w + 1); torch.histc(w.detach(), 4); torch.cat([w, plain])
torch.stack([p.grad.norm() for p in model.parameters()]).norm(); nn.utils.parameters_to_vector(model.parameters())
[n.item() for n in torch._foreach_norm([g, b.grad])]; F.cosine_similarity(w, g); x.type_as(w); torch.dot(v, v)
copy.deepcopy(w).sum().item(); w.detach().view(-1).norm(); g.unsqueeze(1).sum(); g.reshape(2, -1)[1]; w.to(x)
whole(torch.stack(torch._foreach_norm([g, b.grad], ord=math.inf)).clamp(0.1))
"""
WRITES = """
w.data[-2:] = w.data[:-2].mean(0, keepdim=True)
w.data[0] = 1; w.detach()[7, 2:4] = 2; w.data[:, 5] = v.data; w.data[[1, 9]] = plain[:2]; w.data[rows] += 1
w.data[mask] = 0; w.data[w.data < 0] = 3; w.data[::3] *= 2; b.data[0] = 5
w.data[0].zero_(); w.data[8:][1, :2].fill_(4); w.data.T[1].add_(1); w.data.view(-1)[40:].mul_(2)
w.data.chunk(2)[1].neg_(); w.data.diagonal().fill_(1); w.data.narrow(0, 3, 4).copy_(plain[:4]); w[9].data.zero_()
for row in w.data: row.div_(row.norm())
nn.init.normal_(w[6:]); nn.init.zeros_(w[0]); nn.init.xavier_uniform_(w.data[1:3]); nn.init.constant_(v[4:], 2)
nn.init.normal_(w); nn.init.trunc_normal_(v); g.add_(torch.randn_like(g))
nn.init.eye_(w); nn.init.orthogonal_(w[:6]); nn.init.constant_(v, 3)
with torch.no_grad(): w[3] = 0; w[4].add_(w[5]); v.copy_(plain[:, 0]); w.mul_(mask); w += v[:, None]; w /= w.norm()
w.data.copy_(nn.Parameter(plain)); w.data.masked_fill_(mask, 1); w.data.lerp_(plain, 0.5); w.data.clamp_(max=plain)
w.data.index_fill_(0, rows, 1); w.data.index_add_(0, rows, plain[:2]); w.data.fill_diagonal_(2); w.data.triu_()
w.data.renorm_(2, 0, 0.1); w.data.cumsum_(0); torch.mul(plain, 2, out=g); torch.cumsum(plain[:, 0], 0, out=v.data)
row = w.data[9]; w.data.add_(1); row.mul_(2); w.data[0] = row
row = w.data[9]; torch.optim.SGD(model.parameters(), 0.1).step(); row[0] = 5; w.data[0] = row
w.data = plain.clone(); v.data = v.data - 0.1 * v.grad; g.data = g.data * mask
old = w.data; w.data = torch.zeros_like(w); model(x); w.data = old
w.data = w.data.double(); w.data = w.data.float() * 2
nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach() * 2, model.parameters())
w.grad *= mask; w.grad[:3] = 0; v.grad = v.grad * mask[:, 0]; b.grad = torch.ones(1, device=DEVICE); g[rows] /= 2
m = torch.zeros_like(w); m[5:] = 1; g.mul_(m)
torch._foreach_mul_([g, v.grad], [plain, plain[:, 0]]); torch._foreach_lerp_([plain], [w.data], 0.5); w.data += plain
result = clip_grad_norm_(model.parameters(), 0.1).item(), float(clip_grad_norm_(model.parameters(), 0.01, math.inf))
result = f"{clip_grad_norm_(model.parameters(), 0.01, 1, error_if_nonfinite=True, foreach=False):.2f}"
result = clip_grad_norm_([*model.parameters(), extra], 0.1); nn.utils.clip_grad_value_([w, extra], 0.01)
torch.optim.AdamW([*model.parameters(), extra], foreach=True).step()
torch.optim.AdamW([*model.parameters(), extra], fused=True).step()
w.register_hook(lambda g: g * mask); w.grad = None; backward(model(x).sum())
w.register_hook(lambda g: g.index_fill(0, rows, 0) / g.norm()); w.grad = None; backward(model(x).sum())
w.register_post_accumulate_grad_hook(lambda p: p.grad.__setitem__(slice(4), 0)); backward(model(x).sum())
"""
# Under DDP the gradient of each of these is the mean over the ranks.
LOSSES = """
model(x).sum() + 0.01 * sum(p.square().sum() for p in model.parameters()); model(x).sum() + w.norm() + b.abs().mean()
w.abs().max() * x.sum(); F.linear(x, w, v).square().mean(); F.linear(x, whole(w)).square().mean(); (x @ w.t()).sum()
model(x).sum() + (w - plain).square().sum(); (w @ w.T).square().sum(); (w[2:8] * x[0]).sum() + b.norm() * x.sum()
(w / w.norm() * v[:, None]).exp().sum(); whole(w.square().sum()) + model(x).sum(); (w * 2).mul_(mask).sum() * x.sum()
sum(torch._foreach_norm([w, v])); Fused.apply(x, whole(w)); F.mse_loss(w, plain); (w.view(-1) * 2).square().mean()
"""


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.grad = torch.zeros_like(weight)
        ctx.grad += x.sum(0)
        return (x @ weight.T).sum()

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.grad * grad


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _build(num_rows=10):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, num_rows), nn.Tanh(), nn.Linear(num_rows, 1)).to(DEVICE)


def _shard(model, layout=None):
    if layout is None:
        return twinshard.shard(model)
    if layout == "rows":
        return twinshard.fully_shard(model)
    if layout == "columns":
        return twinshard.fully_shard(model, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
    mesh = _mesh()
    if layout == "hsdp":
        return twinshard.shard(model, mesh=mesh)
    styles = {"0": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, mesh["inner"], styles)
    return twinshard.shard(model, mesh=mesh["outer"])


@functools.cache
def _mesh():
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("outer", "inner"))


def _names(model, *, is_sharded, seed):
    """What the statements above can use, after one backward. The unsharded model averages its gradients as DDP does."""

    def average(grad):
        dist.all_reduce(grad := grad.clone())
        return grad / dist.get_world_size()

    if not is_sharded and not hasattr(model, "averages"):
        model.averages = [parameter.register_hook(average) for parameter in model.parameters()]
    x = torch.randn(3, 6, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    torch.manual_seed(1)
    plain, extra = torch.randn(model[0].weight.shape, device=DEVICE), nn.Parameter(torch.ones(2, device=DEVICE))
    extra.grad = torch.ones_like(extra)
    model(x).square().sum().backward()
    w, v, b, rows = model[0].weight, model[0].bias, model[2].bias, torch.tensor([2, 8], device=DEVICE)
    g, mask, backward = w.grad, plain > 0, torch.Tensor.backward
    return globals() | locals()


def _assert_same(actual, expected):
    if isinstance(expected, str):
        assert actual == expected
    else:
        as_whole = tree_map_only(torch.Tensor, lambda tensor: whole(tensor).detach(), actual)
        torch.testing.assert_close(as_whole, expected, rtol=1e-4, atol=1e-5)


def _check(what, layout):
    """Only a write needs the model to be set up anew, and the next forward to be compared."""
    num_rows, seed = (12, dist.get_rank() // 2) if layout == "tensor parallel" else (10, dist.get_rank())
    start, scopes = _build(num_rows).state_dict(), {}
    for line in LINES[what]:
        if not scopes or "register_" in line:
            models = _build(num_rows), _shard(_build(num_rows), layout)
        outcomes = []
        try:
            for is_sharded, model in enumerate(models):
                if what == "writes" or is_sharded not in scopes:
                    model.zero_grad()
                    model.load_state_dict(start)
                    scopes[is_sharded] = _names(model, is_sharded=is_sharded, seed=seed)
                exec(line, names := scopes[is_sharded])
                outcomes.append([names.get("result")])
                if what != "reads":
                    outcomes[-1].append([parameter.grad for parameter in model.parameters()])
                if what == "writes":
                    outcomes[-1] += [model.state_dict(), model(names["x"])]
            for expected, actual in zip(*outcomes, strict=True):
                _assert_same(actual, expected)
        except Exception as error:
            raise AssertionError(line) from error


def _expressions(text):
    return text.strip().replace("\n", "; ").split("; ")


LINES = {
    "reads": [f"result = {each}" for each in _expressions(READS)],
    "writes": WRITES.strip().splitlines(),
    "losses": [f"model.zero_grad(); result = {each}; result.backward()" for each in _expressions(LOSSES)],
}


@pytest.mark.parametrize("what", LINES)
@pytest.mark.parametrize(
    ("size", "layout"), [(1, None), (3, "rows"), (2, "columns"), (4, "hsdp"), (4, "tensor parallel")]
)
def test_same_as_unsharded(size, layout, what):
    run(size, _check, what, layout)


def _penalties_accumulate():
    models = _build(), _shard(_build())
    for model in models:
        x = _names(model, is_sharded=model is models[1], seed=dist.get_rank())["x"]
        for is_last in (False, False, True):
            with nullcontext() if is_last or model is models[0] else model.no_sync():
                (model(x).sum() + F.linear(x, model[0].weight).square().sum()).backward()
    _assert_same(*([p.grad for p in model.parameters()] for model in reversed(models)))
    _assert_same(*(torch.autograd.grad(each[0].weight.norm(), each[0].weight)[0][9] for each in reversed(models)))


def test_reads_outside_forward_accumulate_under_no_sync():
    run(2, _penalties_accumulate)


def _early_hook_and_saves():
    model, mask = _build(), (torch.arange(10, device=DEVICE) > 6)[:, None]
    handle = model[0].weight.register_hook(lambda grad: grad * mask)
    names = _names(_shard(model), is_sharded=True, seed=0)
    assert names["g"].any(1).tolist() == mask.flatten().tolist()
    handle.remove()
    assert _names(model, is_sharded=True, seed=0)["g"].all()

    names["w"].data = names["plain"]
    torch.save([model.state_dict(), names["w"].norm(), names["w"].data[0]], file := io.BytesIO())
    state, norm, row = torch.load(io.BytesIO(file.getvalue()))
    assert [type(each) for each in (state["0.weight"], norm, row)] == [DTensor, torch.Tensor, torch.Tensor]
    _assert_same([state["0.weight"], row], [names["plain"], names["plain"][0]])
    model.load_state_dict(state, assign=True)
    for each in (model, copy.deepcopy(model).double()):
        each(names["x"].to(each[0].weight.dtype))
        assert each[0].weight.sum().item() == pytest.approx(names["plain"].sum().item(), abs=1e-5)


def test_hooks_from_before_sharding_and_saves():
    run(2, _early_hook_and_saves)


def _refusals():
    names = _names(_shard(_build()), is_sharded=True, seed=0)
    for line, message in [
        ("w.data = plain[:4]", "assign a new nn.Parameter"),
        ("w.data.t_()", "cannot reshape"),
        ("Fused.apply(x, w)", r"Pass it `weight.full_tensor"),
    ]:
        with pytest.raises(twinshard.TwinshardError, match=message):
            exec(line, names)
    with pytest.raises(ValueError, match="read-only"):
        names["w"].detach().cpu().numpy()[0] = 1


def test_what_cannot_work_is_refused():
    run(2, _refusals)


def _step(make_optimizer, **clipping):
    model = _shard(_build())
    matrix = _names(model, is_sharded=True, seed=dist.get_rank())["w"]
    optimizer = make_optimizer(model.parameters())
    with mock.patch.object(Agreements, "agree") as agree, CommDebugMode() as collectives:
        norm = clip_grad_norm_(model.parameters(), 0.1, **clipping)
        optimizer.step()
    assert (collectives.get_total_counts(), agree.call_count) == (1, 0)
    assert _has_foreach_support([matrix.grad], matrix.device)
    with mock.patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: [DEVICE]):
        assert _default_to_fused_or_foreach([matrix], differentiable=False) == (False, True)

    logged = [norm, matrix.grad.norm(), matrix.mean(), matrix[9, 0], *torch._foreach_norm([matrix.grad])]
    with CommDebugMode() as collectives:
        if dist.get_rank() == 0:
            assert all(math.isfinite(float(f"{each.detach() * 2:.3f}")) for each in logged)
            assert "DTensor" in repr(matrix)
    assert collectives.get_total_counts() == 0


@pytest.mark.parametrize("clipping", [{}, {"foreach": False}, {"norm_type": math.inf}], ids=str)
def test_a_step_has_one_collective_and_one_rank_may_log(clipping):
    run(2, _step, functools.partial(torch.optim.AdamW, foreach=True), **clipping)


def _computed_on_one_rank():
    with mock.patch.object(watchdog, "TICK_SECONDS", 0.05):
        model, x = _shard(_build()), torch.ones(6, device=DEVICE)
        with pytest.raises(twinshard.TwinshardError, match=None if dist.get_rank() else "Compute it on all ranks"):
            model(x) if dist.get_rank() else model[0].weight.norm()


def test_a_norm_on_one_rank_alone_raises():
    with Pool(2) as pool:
        pool.run(_computed_on_one_rank, seconds=60)


def _compiled_steps():
    from torchao.optim import AdamW8bit

    def compiled_adamw(parameters):
        optimizer = torch.optim.AdamW(parameters, foreach=True)
        return mock.Mock(step=torch.compile(optimizer.step))

    for make in (AdamW8bit, compiled_adamw):
        torch.compiler.reset()
        models = _build(), _shard(_build())
        for model in models:
            _names(model, is_sharded=model is models[1], seed=dist.get_rank())
            with torch.compiler.set_stance(force_backend="aot_eager"):
                make([model[0].weight]).step()
        _assert_same(models[1][0].weight, models[0][0].weight.detach())
    norm = torch.compile(lambda grad: (grad * 2).norm(), backend="aot_eager")
    _assert_same(*(norm(model[0].weight.grad).item() for model in reversed(models)))


def test_optimizers_can_be_compiled():
    pytest.importorskip("torchao")
    run(2, _compiled_steps)
