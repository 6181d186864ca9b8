"""We override and call methods that transformers, TRL and Accelerate keep private. An upgrade must not go unnoticed."""

import inspect

import accelerate
import pytest
import transformers
import trl

from twinshard.hf import Accelerator, ShardedTrainerMixin

SIGNATURES = {
    transformers.Trainer: {
        "create_accelerator_and_postprocess": "",
        "train": "resume_from_checkpoint trial ignore_keys_for_eval",
        "save_model": "output_dir _internal_call",
        "_move_model_to_device": "model device",
        "_save": "output_dir state_dict",
        "_save_checkpoint": "model trial",
        "_save_optimizer_and_scheduler": "output_dir",
        "_save_rng_state": "output_dir",
        "_load_from_checkpoint": "resume_from_checkpoint model",
        "_load_optimizer_and_scheduler": "checkpoint",
        "_load_best_model": "",
    },
    trl.DPOTrainer: {"_precompute_ref_logps": "dataset name batch_size"},
    accelerate.Accelerator: {
        "prepare_model": "model device_placement evaluation_mode",
        "prepare_optimizer": "optimizer device_placement",
        "get_state_dict": "model unwrap",
        "save_state": "output_dir safe_serialization save_model_func_kwargs",
        "load_state": "input_dir load_kwargs load_model_func_kwargs",
    },
}


@pytest.mark.parametrize("owner", SIGNATURES)
def test_signatures_are_those_that_we_built_on(owner):
    found = {name: " ".join(inspect.signature(getattr(owner, name)).parameters) for name in SIGNATURES[owner]}
    assert found == {name: f"self {names}".strip() for name, names in SIGNATURES[owner].items()}


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (ShardedTrainerMixin, [transformers.Trainer, trl.SFTTrainer, trl.DPOTrainer, trl.GRPOTrainer]),
        (Accelerator, [accelerate.Accelerator]),
    ],
)
def test_every_override_is_listed(ours, stock):
    """This also fails when they add a method with the name of one of our own."""
    shared = {name for name in vars(ours) if not name.startswith("__") and any(hasattr(each, name) for each in stock)}
    listed = {name for owner in stock for name in SIGNATURES.get(owner, ())}
    assert shared == listed - {"_save"}  # that one is only called
