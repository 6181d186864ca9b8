"""`twinshard train` as the README starts it: with its own launcher, on every card, in bf16 on GPUs."""

import json
import subprocess
import sys

from tests import pool
from tests.gpu.common import ON_GPU


def test_the_default_job_learns(tmp_path):
    if ON_GPU:
        pool.close_pools()  # the job takes its budget from the whole card
    options = ["--sample-tokens", "4"] + ([] if ON_GPU else ["--steps", "20", "--seq-len", "32", "--batch-size", "4"])
    command = [sys.executable, "-m", "twinshard", "train", "--out", tmp_path / "run", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{pool.DEVICE.upper()} ranks" in done.stdout
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    # An untrained model has 5.5. The full job reaches 1.62 on CPUs.
    assert last["validation_loss"] < (1.8 if ON_GPU else 3.6)
