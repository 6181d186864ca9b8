"""Every case gives the unsharded model's losses, gradients and weights, on the adversarial stream."""

import pytest

from tests.engine import loops, structures
from tests.parity import Case, assert_parity, drop_in
from tests.pool import run
from twinshard.engine.blocks import find_blocks
from twinshard.plan.choices import BlockPlan, Plan

CASES = {
    name: case
    for module in (structures, loops)
    for name, case in vars(module).items()
    if name.islower() and isinstance(case, type) and issubclass(case, Case)
}


def _check(name, variant):
    case = CASES[name]()
    if variant == "drop-in":
        assert_parity(case, drop_in, large=False)
    elif variant == "mixed plan":
        choices = [
            BlockPlan("all"),
            BlockPlan("cheap", "resident", "once"),
            BlockPlan(reduce="once"),
            BlockPlan("cheap"),
        ]
        model = case.build()
        num_blocks = len(find_blocks(model, case.options(model).get("blocks")))
        assert_parity(case, plan=Plan(tuple(choices[number % 4] for number in range(num_blocks)), frugal=True), seed=1)
    else:
        # A pinned route keeps a lone rank on the path of several.
        assert_parity(case, route=variant)


@pytest.mark.parametrize(
    ("size", "variant"), [(1, "auto"), (1, "grouped"), (2, "auto"), (2, "mixed plan"), (3, "auto"), (3, "drop-in")]
)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_unsharded_model(name, size, variant):
    run(size, _check, name, variant, seconds=40)
