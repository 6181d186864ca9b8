"""One loop, run with `twinshard.hf.Accelerator` and with the stock one under DDP."""

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import ProjectConfiguration, TorchDynamoPlugin
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import twinshard
from tests.integrations.common import VOCAB, assert_same, batch, llama, run_isolated, train, weights
from tests.pool import DEVICE
from twinshard import TwinshardError

CPU = DEVICE == "cpu"


def _prepare(accelerator, optimizer_class=torch.optim.SGD, order="together"):
    model = llama(attention_dropout=0.0 if optimizer_class is torch.optim.SGD else 0.1)
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(torch.randint(VOCAB, (20, 7), generator=torch.Generator().manual_seed(0)), batch_size=2)
    if order == "together":
        return accelerator.prepare(model, optimizer, scheduler, loader)
    return [accelerator.prepare(each) for each in (optimizer, scheduler, loader)], accelerator.prepare(model)


def _epoch(accelerator, model, optimizer, scheduler, loader):
    for tokens in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
            if accelerator.sync_gradients:
                assert accelerator.clip_grad_norm_(model.parameters(), 0.5) > 0.5
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return accelerator.unwrap_model(model)


def _check_training():
    stock = accelerate.Accelerator(cpu=CPU, gradient_accumulation_steps=2)
    expected = _epoch(stock, *_prepare(stock))
    ours = twinshard.hf.Accelerator(cpu=CPU, gradient_accumulation_steps=2)
    model = _epoch(ours, *_prepare(ours))
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert_same(model, expected, start=weights(llama()))

    ours = twinshard.hf.Accelerator(cpu=CPU, gradient_accumulation_steps=2, shard_options={"recompute": 2})
    others, model = _prepare(ours, order="model last")
    assert_same(_epoch(ours, model, *others), expected)
    assert [block.recompute for block in twinshard.report(model).plan.blocks] == ["all", "all", "nothing"]


def test_accumulation_matches_ddp_in_any_order_of_preparing():
    run_isolated(_check_training)


def _check_optimizer_state():
    def started():
        model = llama()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return train(model, optimizer), optimizer

    assert_same(train(*twinshard.hf.Accelerator(cpu=CPU).prepare(*started())), train(*started()))


def test_an_optimizer_keeps_the_state_that_it_had():
    run_isolated(_check_optimizer_state)


def _check_resuming(folder):
    def start():
        project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
        accelerator = twinshard.hf.Accelerator(cpu=CPU, gradient_accumulation_steps=2, project_config=project)
        prepared = _prepare(accelerator, torch.optim.Adam)
        return accelerator, prepared, accelerator.prepare(nn.Linear(3, 5))

    accelerator, prepared, second = start()
    hooked = []
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: hooked.extend(models))
    _epoch(accelerator, *prepared)
    nn.init.constant_(second.bias, 7)
    accelerator.save_state()
    assert hooked == [prepared[0], second]
    expected = _epoch(accelerator, *prepared)

    accelerator, prepared, restored = start()
    accelerator.load_state()
    assert_same(_epoch(accelerator, *prepared), expected, atol=0)
    assert_same(restored, second, atol=0)


def test_load_state_resumes_exactly(tmp_path):
    run_isolated(_check_resuming, tmp_path)


def _check_whole_weights(folder):
    accelerator = twinshard.hf.Accelerator(cpu=CPU, mixed_precision="bf16")
    model = train(accelerator.prepare(llama()))
    state, expected = accelerator.get_state_dict(model), {name: value.cpu() for name, value in weights(model).items()}
    assert_same(state, expected if accelerator.is_main_process else {}, atol=0)
    accelerator.unwrap_model(model).save_pretrained(
        folder / "pretrained", is_main_process=accelerator.is_main_process, state_dict=state
    )
    accelerator.save_model(model, folder / "plain")
    accelerator.save_state(folder / "state")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(folder / "pretrained"), expected, atol=0)
    del expected["lm_head.weight"]
    assert_same(safetensors.torch.load_file(folder / "plain/model.safetensors"), expected, atol=0)
    alone = twinshard.shard(llama())
    twinshard.load(folder / "state/sharded", alone)
    assert_same(alone, model, atol=0)


def test_whole_weights_reach_the_first_rank(tmp_path):
    run_isolated(_check_whole_weights, tmp_path)


def _check_evaluation_mode():
    accelerator = twinshard.hf.Accelerator(cpu=CPU, mixed_precision="bf16", shard_options={"recompute": True})
    trained, evaluated = (accelerator.prepare_model(llama().bfloat16(), evaluation_mode=mode) for mode in (False, True))
    assert (trained.dtype, evaluated.dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(trained(**batch(0, dist.get_rank())).loss, evaluated(**batch(0, dist.get_rank())).loss)


def test_an_evaluated_model_gets_no_master_shards():
    run_isolated(_check_evaluation_mode)


def _check_regions():
    torch.compiler.reset()
    plugin = TorchDynamoPlugin(backend="eager", fullgraph=True, use_regional_compilation=True)
    model = twinshard.hf.Accelerator(cpu=CPU, dynamo_plugin=plugin).prepare(llama())
    before = counters["stats"]["unique_graphs"]
    assert_same(train(model), train(llama()))
    assert counters["stats"]["unique_graphs"] == before + 1


def test_regional_compilation_compiles_the_blocks():
    run_isolated(_check_regions)


def test_other_sharding_is_refused():
    with pytest.raises(TwinshardError, match="fsdp_plugin is set"):
        twinshard.hf.Accelerator(fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(fsdp_version=2))
