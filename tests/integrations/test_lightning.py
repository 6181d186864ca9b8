"""The recipe of docs/integrations.md: shard inside Lightning's own `ModelParallelStrategy`."""

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import twinshard
from tests.integrations.common import assert_same, backward, batch, llama, run_isolated, weights
from tests.pool import DEVICE

SIZES = {"data_parallel_size": 2, "tensor_parallel_size": 1}


def _optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def _reference(steps):
    """Two micro-batches for each step, clipped, in one process."""
    model = llama()
    optimizer = _optimizer(model)
    for step in range(steps):
        backward(model, 2 * step), backward(model, 2 * step + 1)
        torch._foreach_div_([parameter.grad for parameter in model.parameters()], 2)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
    return model


def _check_fabric(folder, devices=2, num_nodes=1):
    strategy = FabricStrategy(lambda model, mesh: twinshard.shard(model, mesh=mesh["data_parallel"]), **SIZES)
    fabric = lightning.Fabric(accelerator=DEVICE, devices=devices, num_nodes=num_nodes, strategy=strategy)
    fabric.launch()
    for steps in (range(2), range(2, 3)):
        model = fabric.setup_module(llama())
        optimizer = fabric.setup_optimizers(_optimizer(model))
        if steps.start:
            fabric.load(folder, {"model": model, "optimizer": optimizer})
        for step in steps:
            for part in range(2):
                with fabric.no_backward_sync(model, enabled=part == 0):
                    fabric.backward(model(**batch(2 * step + part, fabric.global_rank)).loss / 2)
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
        if not steps.start:
            fabric.save(folder, {"model": model, "optimizer": optimizer})
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert_same(model, _reference(3), start=weights(llama()))


def test_fabric_trains_and_resumes(tmp_path):
    run_isolated(_check_fabric, tmp_path)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def configure_model(self):
        twinshard.shard(self.model, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return _optimizer(self.model)

    def training_step(self, _, number):
        return self.model(**batch(2 * self.global_step + number % 2, self.global_rank)).loss

    def validation_step(self, *_):
        self.log("loss", self.model(**batch(9, 0)).loss)


def _check_lightning(folder, devices=2, num_nodes=1):
    for epochs, resume in [(2, None), (3, folder / "saved")]:
        module = Module()
        trainer = lightning.Trainer(
            accelerator=DEVICE,
            devices=devices,
            num_nodes=num_nodes,
            strategy=ModelParallelStrategy(**SIZES),
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, DataLoader(range(4)), DataLoader(range(2)), ckpt_path=resume)
        if resume is None:
            trainer.save_checkpoint(folder / "saved")
    reference = _reference(3)
    assert all(isinstance(parameter, DTensor) for parameter in module.parameters())
    (metrics,) = trainer.validate(module, DataLoader(range(2)), verbose=False)  # this calls configure_model again
    assert_same(module.model.to(DEVICE), reference, start=weights(llama()))
    torch.testing.assert_close(metrics["loss"], reference(**batch(9, 0)).loss.item(), atol=1e-5, rtol=0)


def test_lightning_trains_validates_and_resumes(tmp_path):
    run_isolated(_check_lightning, tmp_path)
