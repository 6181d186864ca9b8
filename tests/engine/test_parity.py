"""Every case gives the unsharded model's losses, gradients and weights, on the adversarial stream."""

from itertools import cycle, islice
from typing import NamedTuple

import pytest

from tests.engine import loops, structures
from tests.parity import Case, assert_parity, drop_in, over
from tests.pool import run
from twinshard.engine.params.blocks import find_blocks
from twinshard.plan.choices import BlockPlan, Plan

CASES = {
    name: case
    for module in (structures, loops)
    for name, case in vars(module).items()
    if name.islower() and isinstance(case, type) and issubclass(case, Case)
}
MIXED = [BlockPlan("all"), BlockPlan("cheap", "resident", "once"), BlockPlan(reduce="once"), BlockPlan("cheap")]
RESIDENT = [BlockPlan(weights="resident")]
HOST_LOCAL = [BlockPlan(weights="host-local"), BlockPlan("all", "host-local", "once"), BlockPlan()]


class Variant(NamedTuple):
    size: int
    link: str  # see `over`
    optimizer: str  # see `optimizer_pair`
    options: dict
    blocks: list[BlockPlan] | None = None  # repeated until every block has a choice
    frugal: bool = False


VARIANTS = {
    "1-auto": Variant(1, "own", "stock", {}),
    # A pinned route keeps a lone rank on the path of several.
    "1-grouped-resident": Variant(1, "own", "by hand", {"route": "grouped"}, RESIDENT),
    "2-auto": Variant(2, "own", "stock", {}),
    "2-frugal": Variant(2, "own", "unseen", {"seed": 1}, MIXED, frugal=True),
    "3-drop-in": Variant(3, "own", "stock", {"wrap": drop_in, "large": False}),
    "3-auto": Variant(3, "own", "by hand", {}),
    # The link that NCCL uses, in each route. Large parameters skip the stage, as in `as_if_large`.
    "2-collectives-grouped-mixed": Variant(2, "collectives", "by hand", {"route": "grouped", "seed": 2}, MIXED),
    "2-collectives-flat-resident": Variant(2, "collectives", "unseen", {"route": "flat"}, RESIDENT),
    "4-collectives-host-local": Variant(4, "collectives", "by hand", {"ranks_per_host": 2}, HOST_LOCAL),
    "4-collectives-two-level": Variant(4, "collectives", "unseen", {"ranks_per_host": 2, "route": "two-level"}),
}


def check(name, variant):
    case, options = CASES[name](), variant.options
    if variant.blocks:
        model = case.build()
        num_blocks = len(find_blocks(model, case.options(model).get("blocks")))
        options = options | {"plan": Plan(tuple(islice(cycle(variant.blocks), num_blocks)), variant.frugal)}
    with over(variant.link):
        assert_parity(case, optimizer=variant.optimizer, **options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_the_unsharded_model(name, variant):
    run(VARIANTS[variant].size, check, name, VARIANTS[variant], seconds=60)
