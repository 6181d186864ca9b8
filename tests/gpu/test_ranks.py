"""Every feature on 1, 2 and 4 ranks, and on all cards. A pool is slow to start, so its tests stand together."""

from functools import partial

import pytest

from tests.engine import test_parity
from tests.gpu.common import OPTIMIZERS, SIZES, has_two_hosts, run
from tests.gpu.device import DEVICE_CHECKS
from tests.gpu.features import FEATURES, FEATURES_OF_FOUR
from tests.gpu.integrations import INTEGRATIONS
from tests.gpu.training import fine_tuning
from tests.pool import BACKEND, PLAIN_BACKEND


def parity(number, name, folder):
    """An awkward model or loop, on streams that sleep at random, and with buffers that are poisoned when free."""
    blocks = [test_parity.MIXED, test_parity.RESIDENT, None][number % 3]
    test_parity.check(name, test_parity.Variant(0, "own", OPTIMIZERS[number % 2], {"route": "grouped"}, blocks))


EVERYWHERE = FEATURES | {check.__name__: check for check in (*DEVICE_CHECKS, fine_tuning)}
PARITY = {name: partial(parity, number, name) for number, name in enumerate(test_parity.CASES)}
CHECKS = EVERYWHERE | FEATURES_OF_FOUR | PARITY | {name: check for name, (check, _) in INTEGRATIONS.items()}
# With a plain "nccl" there is no Gloo group for the hosts to agree over, until twinshard makes one.
WITH_A_PLAIN_BACKEND = ["default", "bf16 resident", "planned", "host-local", "replicas", "resuming", "fine_tuning"]
WITH_A_PLAIN_BACKEND += ["hugging_face_weights", "generating", "a_step_never_waits_for_the_device"]


def _tests():
    for size in SIZES:
        for name in EVERYWHERE | (FEATURES_OF_FOUR if has_two_hosts(size) else {}):
            yield pytest.param(size, BACKEND, name, id=f"{size}-{name}")
        if size == 2:
            yield from (pytest.param(size, BACKEND, name, id=f"2-{name}") for name in PARITY)
            for name, (_, mark) in INTEGRATIONS.items():
                yield pytest.param(size, BACKEND, name, id=f"2-{name}", marks=mark)
    yield from (pytest.param(4, PLAIN_BACKEND, name, id=f"4-plain-{name}") for name in WITH_A_PLAIN_BACKEND)


def _check(name, folder):
    CHECKS[name](folder)


@pytest.mark.parametrize(("size", "backend", "name"), list(_tests()))
def test_feature(size, backend, name, tmp_path):
    run(size, _check, name, tmp_path, backend=backend)
