import pytest
import torch
import torch.distributed.checkpoint
from torch._dynamo.backends.debugging import aot_eager

import twinshard
from tests.integrations.common import assert_same, llama, train, weights
from tests.pool import run

LAYERS = 5


class Counter:
    """A backend that counts the graphs with attention in them, which are the blocks', and how often they run."""

    def __init__(self):
        self.num_graphs = self.num_block_graphs = self.num_block_runs = 0

    def __call__(self, graph, inputs):
        compiled, is_block = aot_eager(graph, inputs), "scaled_dot_product_attention" in graph.code
        self.num_graphs += 1
        self.num_block_graphs += is_block

        def counted(*args):
            self.num_block_runs += is_block
            return compiled(*args)

        return counted


def _in_place(model, backend):
    for block in model.model.layers:
        block.compile(backend=backend, fullgraph=True)
    return model


def _wrapped(model, backend):
    for number, block in enumerate(model.model.layers):
        model.model.layers[number] = torch.compile(block, backend=backend, fullgraph=True)
    return model


def _whole(model, backend):
    return torch.compile(model, backend=backend)


def _check_blocks(compile_, order, folder):
    torch.compiler.reset()
    counter, model, options = Counter(), llama(layers=LAYERS), {"recompute": 2, "resident": 1}
    if order == "before":
        model = twinshard.shard(compile_(model, counter), **options)
    else:
        model = compile_(twinshard.shard(model, **options), counter)
    train(model, steps=range(1))
    num_graphs = counter.num_graphs
    train(model, steps=range(1, 3))

    assert (counter.num_graphs, counter.num_block_graphs) == (num_graphs, 1)
    assert counter.num_block_runs == 3 * (LAYERS + 2)  # two blocks run again in backward
    assert twinshard.report(model).num_escapes == 0
    assert_same(model, train(llama(layers=LAYERS)), start=weights(llama(layers=LAYERS)))

    # The checkpoint's keys are those of the model without compilation.
    twinshard.save(folder, model)
    keys = torch.distributed.checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert {key for key in keys if key.startswith("model.")} == {f"model.{key}" for key in weights(model)}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("compile_", [_in_place, _wrapped, _whole])
def test_identical_blocks_share_one_graph(compile_, order, tmp_path):
    run(2, _check_blocks, compile_, order, tmp_path)
