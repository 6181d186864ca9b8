"""benchmarks/fine_tune.py with a tiny model: `twinshard train` gives the losses of one unsharded process."""

import torch
import torch.distributed as dist

from benchmarks import fine_tune
from tests.gpu.common import has_two_hosts, llama
from tests.pool import DEVICE
from twinshard.data.tokens import byte_tokenizer


def fine_tuning(folder):
    source, out, lr = folder / "model", folder / "run", 1e-2
    if dist.get_rank() == 0:
        llama(vocab_size=259, tied=True).save_pretrained(source)
        byte_tokenizer().save_pretrained(source)
    dist.barrier()
    report = fine_tune.sharded(source, lr, out)
    assert (report.route == "two-level") == has_two_hosts(dist.get_world_size())
    if dist.get_rank() == 0:
        ours = fine_tune.logged(out)
        torch.testing.assert_close(ours, fine_tune.unsharded(source, lr, out, DEVICE), rtol=fine_tune.TOLERANCE, atol=0)
        assert ours[-1, 0] < ours[0, 0] - 1
