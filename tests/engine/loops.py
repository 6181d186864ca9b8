"""Training loops that are hard on static buffers. Each lower-case class is one case."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from tests.parity import Block, Case, Net, no_sync, whole
from tests.pool import DEVICE


class accumulation(Case):
    def backward(self, model, step):
        total = 0
        for number in range(3):
            with no_sync(model, step > 0 and number < 2):
                total += super().backward(model, step).detach()
        return total


class accumulation_abandoned_halfway(Case):
    def backward(self, model, step):
        with no_sync(model):
            super().backward(model, step)
        model.zero_grad()
        return super().backward(model, step)


class some_gradients_discarded_halfway(Case):
    def backward(self, model, step):
        with no_sync(model):
            super().backward(model, step)
        model.blocks[2].up.bias.grad = model.blocks[1].up.weight.grad = None
        return super().backward(model, step)


class clipping(Case):
    def update(self, model, optimizer, step):
        nn.utils.clip_grad_norm_(model.parameters(), 0.05, norm_type=[2, 1, float("inf")][step])
        super().update(model, optimizer, step)


class blocks_repeated_and_skipped(Case):
    def body(self, net, x, step):
        for index in [[0, 2, 0, 2, 1, 1, 3, 4, 0], [4, 2], [0, 1, 2, 3, 4]][step]:
            x = net.blocks[index](x)
        return x


class forwards_and_backwards_in_any_order(Case):
    def backward(self, model, step):
        first, second, dropped, third = (model(self.tokens()) for _ in range(4))
        second.backward(retain_graph=True)
        with torch.no_grad():
            model(self.tokens())
        F.softplus(first - 0.5 * third + second).backward()
        return dropped


class evaluation_first_and_between(Case):
    def backward(self, model, step):
        with torch.inference_mode():
            before = model(self.tokens()).item()
        loss = super().backward(model, step)
        with torch.no_grad():
            return loss + before + model(self.tokens())


class submodules_called_without_the_root(Case):
    def backward(self, model, step):
        tokens = self.tokens()
        x = model.embed(tokens)
        for block in model.blocks[:3]:
            x = block(x)
        x = model.blocks[4].down(model.blocks[3].up(x))
        loss = self.loss(model, model.norm(x), tokens)
        loss.backward()
        return loss


class gradients_of_inputs_only(Case):
    def body(self, net, x, step):
        self.embedded = x
        return super().body(net, x, step)

    def backward(self, model, step):
        (saliency,) = torch.autograd.grad(model(self.tokens()), self.embedded)
        return saliency.sum() + super().backward(model, step)


class gradient_penalty(gradients_of_inputs_only):
    def backward(self, model, step):
        loss = model(self.tokens())
        (saliency,) = torch.autograd.grad(loss, self.embedded, create_graph=True)
        loss = loss + 10 * saliency.square().sum()
        loss.backward()
        return loss


class gradient_taken_inside_forward(Case):
    def body(self, net, x, step):
        (force,) = torch.autograd.grad(super().body(net, x, step).sum(), x, create_graph=True)
        return x + 0.1 * force


class gradients_of_some_parameters(Case):
    def backward(self, model, step):
        loss = model(self.tokens())
        loss.backward(inputs=[model.blocks[1].up.weight, model.blocks[3].norm.bias])
        return loss


class gradients_returned_by_autograd(Case):
    def backward(self, model, step):
        loss = model(self.tokens())
        for parameter, grad in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.grad = grad
        return loss


class hooks_on_parameters(Case):
    def build(self):
        net = Net(self)
        net.blocks[1].up.weight.register_hook(lambda grad: 3 * grad)
        return net

    def backward(self, model, step):
        def halve(parameter):
            parameter.grad.mul_(0.5)

        with model.blocks[2].norm.weight.register_post_accumulate_grad_hook(halve):
            return super().backward(model, step)


class penalty_on_the_shards(Case):
    def backward(self, model, step):
        total = 0
        for _ in range(2):
            penalty = sum(parameter.square().sum() for parameter in model.parameters())
            loss = model(self.tokens()) + 0.01 * (penalty.full_tensor() if isinstance(penalty, DTensor) else penalty)
            loss.backward()
            total += loss.detach()
        return total


class weight_of_a_block_read_from_outside(Case):
    def body(self, net, x, step):
        return super().body(net, x * net.blocks[0].up.weight[0], step)


class update_through_data(Case):
    def update(self, model, optimizer, step):
        for parameter in model.parameters():
            parameter.data = parameter.data - 0.1 * parameter.grad
        model.zero_grad()


class autocast(Case):
    def backward(self, model, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(self.tokens())
        loss.backward()
        return loss

    num_steps = 1  # later ones magnify the last bit of a weight into a rounding step of bf16


class freezing_and_unfreezing(Case):
    def backward(self, model, step):
        model.requires_grad_(True)
        for part in [[model.blocks[:2], model.embed], [model.blocks[3].up, model.norm], []][step]:
            part.requires_grad_(False)
        return super().backward(model, step)


class weights_edited_at_any_time(Case):
    def backward(self, model, step):
        with torch.no_grad():
            model(self.tokens())
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
        super().backward(model, step)
        model.blocks[0].up.weight.data.add_(0.1)
        loss = model(self.tokens())
        model.blocks[4].down.weight.data.mul_(1.1)
        loss.backward()
        return loss


class one_rank_edits_its_own_rows(Case):
    def backward(self, model, step):
        super().backward(model, step)
        weight = model.blocks[0].up.weight
        if not isinstance(weight, DTensor):
            weight.data[0] += 1
        elif dist.get_rank() == 0:
            weight.data.to_local()[0] += 1
        return super().backward(model, step)


class weights_loaded_between_steps(Case):
    def backward(self, model, step):
        if step == 0:
            self.shards = {name: value.clone() for name, value in model.state_dict().items()}
        else:
            super().backward(model, step)
            model.load_state_dict(self.shards if step == 1 else {k: 0.5 * whole(v) for k, v in self.shards.items()})
        return super().backward(model, step)


class moving_average_of_a_copy(Case):
    def backward(self, model, step):
        if step == 0:
            self.average = copy.deepcopy(model).requires_grad_(False)
        for kept, current in zip(self.average.parameters(), model.parameters(), strict=True):
            kept.data.lerp_(current.data, 0.3)
        tokens = self.tokens()
        loss = (model(tokens) - 0.5 * self.average(tokens)).square()
        loss.backward()
        return loss


class a_gradient_that_the_user_keeps(Case):
    def backward(self, model, step):
        super().backward(model, step)
        kept = model.blocks[0].up.weight.grad
        before = whole(kept)
        model.zero_grad()
        loss = super().backward(model, step)
        assert torch.equal(whole(kept), before)
        return loss


class out_of_memory_then_retry(Case):
    class block(Block):
        def forward(self, x, fail):
            def out_of_memory(*_):
                raise torch.OutOfMemoryError

            hidden = self.up(self.norm(x))
            if fail == "forward":
                out_of_memory()
            if fail == "backward":
                hidden.register_hook(out_of_memory)
            return x + self.down(hidden.tanh())

    def body(self, net, x, step):
        for index, block in enumerate(net.blocks):
            x = block(x, step if index == 2 else None)
        return x

    def backward(self, model, step):
        for where in ("forward", "backward"):
            with contextlib.suppress(torch.OutOfMemoryError):
                model(self.tokens(), where).backward()
            model.zero_grad()
        return super().backward(model, step)


class moved_and_cast_after_sharding(Case):
    def backward(self, model, step):
        model.to(DEVICE, torch.float32)
        return super().backward(model, step).detach()
