"""Models that are hard on static buffers. Each lower-case class is one case."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from tests.parity import VOCABULARY, WIDTH, Block, Case, Net, no_sync


class plain(Case):
    pass


class tied_head(Case):
    def build(self):
        net = Net(self)
        net.head.weight = net.embed.weight
        return net


class weights_shared_between_blocks(Case):
    def build(self):
        net = Net(self)
        net.blocks[3].up.weight = net.blocks[0].up.weight
        net.blocks[4].down = net.blocks[1].down
        return net


class one_block_listed_twice(Case):
    def build(self):
        net = Net(self)
        net.blocks[2] = net.blocks[0]
        return net


class blocks_of_different_sizes(Case):
    def build(self):
        net = Net(self)
        net.blocks = nn.ModuleList(Block(hidden) for hidden in (3, 40, 1, 17, 64))
        return net


class blocks_nested_deeper_than_the_buffers(Case):
    class block(Block):
        def __init__(self, depth=2):
            super().__init__()
            self.inner = nn.ModuleList([type(self)(depth - 1)] if depth else [])

        def forward(self, x):
            hidden = self.up(self.norm(x)).tanh()
            for inner in self.inner:
                x = inner(x)
            return x + self.down(hidden)

    def options(self, model):
        return {"blocks": self.block}


class parallel_branches(Case):
    def body(self, net, x, step):
        a, b, c, d, e = net.blocks
        return e(c(a(x)) * d(b(x)).sigmoid())


class two_towers(Case):
    def build(self):
        net = Net(self)
        net.vision = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), Block(7), Block(7), nn.Linear(WIDTH, WIDTH))
        return net

    def body(self, net, x, step):
        return super().body(net, x + net.vision(x) if step != 1 else x, step)


class tiny_and_empty_parameters(Case):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.gain, self.row = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.randn(1, WIDTH))
            self.nothing = nn.Parameter(torch.ones(0, 3))

        def forward(self, x):
            return self.gain * super().forward(x) + self.row + self.nothing.sum()

    def update(self, model, optimizer, step):
        nn.utils.clip_grad_norm_(model.parameters(), 0.05, norm_type=[2, 1, 2][step])
        super().update(model, optimizer, step)


class parametrized_weights(Case):
    class block(Block):
        def __init__(self):
            super().__init__()
            parametrizations.weight_norm(self.up)
            parametrizations.spectral_norm(self.down)


class linear_subclasses_and_hooks(Case):
    class block(Block):
        class Scaled(nn.Linear):
            def forward(self, x):
                return F.linear(x, 2 * self.weight, self.bias)

        def __init__(self):
            super().__init__()
            self.up = self.Scaled(WIDTH, 19)
            self.down.register_forward_hook(lambda layer, inputs, output: output + layer.weight[:, 0])
            self.norm.register_full_backward_hook(lambda layer, inputs, outputs: (0.5 * inputs[0],))

    def backward(self, model, step):
        with model.blocks[2].register_forward_hook(lambda block, inputs, output: output * block.up.weight[0]):
            return super().backward(model, step)


class a_layer_used_twice_in_its_block(Case):
    class block(Block):
        def forward(self, x):
            return super().forward(super().forward(x)) + self.up.weight.sum(0)


class weights_kept_on_ctx(Case):
    class block(Block):
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.x, ctx.weight = x, weight.detach()
                return x @ weight.T

            @staticmethod
            def backward(ctx, grad):
                return grad @ ctx.weight, grad.flatten(0, 1).T @ ctx.x.flatten(0, 1)

        def forward(self, x):
            return x + self.down(self.Product.apply(self.norm(x), self.up.weight).tanh())


class outputs_that_alias_weights(Case):
    class block(Block):
        def forward(self, x):
            self.cached = self.down.weight.detach()[:, 1]
            return {"x": [super().forward(x).mul_(0.9)], "row": self.up.weight[3]}

    def body(self, net, x, step):
        rows = []
        for block in net.blocks:
            output = block(x)
            x = output["x"][0].add_(0.1)
            rows.append(output["row"])
        return x * (1 + sum(rows)) + sum(block.cached for block in net.blocks)


class losses_from_side_doors(Case):
    class block(Block):
        def forward(self, x):
            self.penalty = self.up(x).square().mean()
            return super().forward(x)

    def loss(self, net, hidden, targets):
        return net.blocks[1].penalty + net.blocks[3].penalty


class head_weight_read_directly(Case):
    def loss(self, net, hidden, targets):
        return F.cross_entropy((hidden @ net.head.weight.T).flatten(0, 1), targets.flatten())


class ranks_use_different_experts(Case):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.first, self.idle, self.second = (nn.Linear(WIDTH, 3 * WIDTH) for _ in range(3))

        def forward(self, x):
            return super().forward(x) + 0.3 * (self.second if dist.get_rank() % 2 else self.first)(x)[..., :WIDTH]


class frozen_base_of_mixed_dtypes(Case):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.requires_grad_(False)
            self.table = nn.Parameter(torch.randint(9, (WIDTH, WIDTH), dtype=torch.uint8), requires_grad=False)
            self.base = nn.Parameter((0.1 * torch.randn(WIDTH, WIDTH)).bfloat16(), requires_grad=False)
            self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False).double()

        def forward(self, x):
            return super().forward(x) + x @ (self.base.float() + self.table / 200) + self.b(self.a(x).double()).float()


class recurrent_layers_and_attention(Case):
    class block(nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent = nn.GRU(WIDTH, WIDTH, batch_first=True)
            self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

        def forward(self, x):
            return x + self.attention(self.recurrent(x)[0], x, x)[0]


class running_statistics_and_dropout(Case):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.batch_norm = nn.BatchNorm1d(6)

        def forward(self, x):
            return super().forward(F.dropout(self.batch_norm(x), 0.3))


class sparse_embedding(Case):
    def build(self):
        net = Net(self)
        net.embed = nn.Embedding(VOCABULARY, WIDTH, sparse=True)
        return net


class parameters_that_share_a_gradient(Case):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))

        def forward(self, x):
            return super().forward(x) * (self.a + self.b).tanh()

    def backward(self, model, step):
        return super().backward(model, step) + super().backward(model, step)


class positions_that_share_an_activations_gradient(parameters_that_share_a_gradient):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.positions = nn.Parameter(torch.randn(2, 6, WIDTH))

        def forward(self, x):
            return x + self.positions

    def update(self, model, optimizer, step):
        model.blocks[1].positions.grad.mul_(2)
        super().update(model, optimizer, step)


class checkpoint_around_blocks(Case):
    def body(self, net, x, step):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=step == 1)
        return x


class checkpoint_around_three_blocks(Case):
    def body(self, net, x, step):
        a, b, c, d, e = net.blocks
        return e(d(checkpoint(lambda x: c(b(a(x))), x, use_reentrant=step == 1)))


class checkpoint_inside_blocks(Case):
    class block(Block):
        def forward(self, x, reentrant):
            x = checkpoint(lambda x: Block.forward(self, x) * self.up.weight[0], x, use_reentrant=reentrant)
            return checkpoint(lambda x: x + self.down(self.up(x)), x, use_reentrant=reentrant)

    def body(self, net, x, step):
        for block in net.blocks:
            x = block(x, step == 1)
        return x


class activations_offloaded(Case):
    def body(self, net, x, step):
        with torch.autograd.graph.save_on_cpu():
            return super().body(net, x, step)


class weights_moved_as_cudnn_flattens_them(Case):
    class block(Block):
        def forward(self, x):
            with torch.no_grad():
                self.up.weight.set_(self.up.weight.clone())
            return super().forward(x)


class ranks_skip_different_blocks(Case):
    """Layer drop. Block 4 runs on one rank only, after so many steps without it that the ranks have forgotten it."""

    num_steps = 6

    def run(self, block, x):
        return block(x)

    def body(self, net, x, step):
        lots = random.Random(10 * step + dist.get_rank())
        for block in net.blocks[:4]:
            x = self.run(block, x) if lots.random() < 0.6 else x
        return self.run(net.blocks[4], x) if step in (0, 5) and dist.get_rank() == 0 else x


class ranks_skip_different_checkpointed_blocks(ranks_skip_different_blocks):
    num_steps = 3

    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=self.is_reentrant)

    def backward(self, model, step):
        self.is_reentrant = step == 1
        with no_sync(model):
            super().backward(model, step + 7)
        return super().backward(model, step)


class ranks_run_blocks_in_different_orders(Case):
    def body(self, net, x, step):
        for index in random.Random(10 * step + dist.get_rank()).choices(range(5), k=3):
            x = net.blocks[index](x)
        return x


class weights_parametrized_for_one_call(Case):
    """As PEFT's LoRA does to fused experts."""

    class block(Block):
        def forward(self, x):
            parametrize.register_parametrization(self.up, "weight", nn.Tanh())
            try:
                return super().forward(x)
            finally:
                parametrize.remove_parametrizations(self.up, "weight", leave_parametrized=False)
                self.up._parameters["bias"] = self.up._parameters.pop("bias")  # which restores the order
