"""Optimizers for the parity cases. Some write to the shards as CUDA's kernels do, which a CPU's kernels never would.

CUDA's foreach and fused kernels take even their outputs through `const_data_ptr()`, so torch's storage never learns of
the write. The fused ones bump no version counter either, and a replayed CUDA graph does not even call `step`.
"""

import ctypes
from functools import partial

import torch
from torch.distributed.tensor import DTensor

SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.05}
# With so large an eps, Adam's update grows with the gradient. It then shows a wrong scale, and magnifies no rounding.
ADAMW = {"lr": 0.1, "betas": (0.5, 0.9), "eps": 1.0, "weight_decay": 0.05}


def local(tensor):
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def write_unseen(target, value):
    """Overwrite a contiguous tensor, and leave no trace of that in its storage or its version counter."""
    value = value.contiguous()
    assert target.is_contiguous() and (value.shape, value.dtype) == (target.shape, target.dtype)
    if target.is_cuda:
        torch._foreach_copy_([target.data], [value])
    elif target.numel():
        address = torch._C._data_address(target) + target.storage_offset() * target.itemsize
        ctypes.memmove(address, value.data_ptr(), value.nbytes)


class ByHand:
    """SGD that is no `torch.optim.Optimizer`, so that no hook hears of its steps."""

    def __init__(self, parameters):
        self.parameters, self.velocities = list(parameters), {}

    def step(self):
        for parameter in self.parameters:
            if parameter.grad is not None:
                weight = local(parameter)
                velocity = local(parameter.grad).add(weight, alpha=SGD["weight_decay"])
                if parameter in self.velocities:
                    velocity += SGD["momentum"] * self.velocities[parameter]
                self.velocities[parameter] = velocity
                write_unseen(weight, weight.add(velocity, alpha=-SGD["lr"]))

    def zero_grad(self, set_to_none=True):
        for parameter in self.parameters:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()


class Unseen(torch.optim.Optimizer):
    """The same update through `Optimizer.step`, as a fused optimizer makes it on a GPU."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.by_hand = ByHand(self.param_groups[0]["params"])

    def step(self):
        self.by_hand.step()


def optimizer_pair(name):
    """How to make the named optimizer, and the plain loop over the parameters whose results it must give."""
    if name in ("foreach", "fused"):  # DTensor has no rule for fused SGD
        return partial(torch.optim.AdamW, **ADAMW, **{name: True}), partial(torch.optim.AdamW, **ADAMW, foreach=False)
    ours = {"stock": partial(torch.optim.SGD, **SGD), "unseen": Unseen, "by hand": ByHand}[name]
    return ours, partial(torch.optim.SGD, **SGD, foreach=False)
