"""Nothing grows over many steps, and nothing outlives the model."""

import gc
import os
import threading
import time
import weakref

import torch

import twinshard
from tests.parity import Case, engine_of, sharded, tokens
from tests.pool import Pool, run


class Short(Case):
    def body(self, net, x, step):
        for block in net.blocks[: 2 + step % 2]:
            x = block(x)
        return x


def _census():
    gc.collect()
    objects = gc.get_objects()
    storages = {each.untyped_storage() for each in objects if type(each) is torch.Tensor and not each.is_sparse}
    return len(objects), sum(storage.nbytes() for storage in storages), len(os.listdir("/dev/fd"))


def _check_flat():
    model = sharded(Short(), recompute=1)
    optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), {}
    for step in range(500):
        with torch.set_grad_enabled(step % 5 > 0), model.no_sync() if step % 5 == 2 else torch.enable_grad():
            loss = model(tokens(), step)
            if step % 5 > 1:
                loss.backward()
        if step % 5 == 4:
            optimizer.step()
            optimizer.zero_grad()
        if step in (94, 99, 499):  # the first census leaves a Python object behind for each storage that it sees
            counts[step] = _census()
    assert counts[499][0] - counts[99][0] < 100, counts
    assert counts[499][1:] == counts[99][1:], counts


def test_memory_is_flat_over_500_mixed_steps():
    run(2, _check_flat)


def _check_deletion():
    def ours():
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("twinshard")]

    model = sharded(memory_budget="8GiB")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        model(tokens()).backward()
        optimizer.step()
        optimizer.zero_grad()
    tensors = [buffer.memory for buffer in engine_of(model).pool.buffers.values()]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*tensors, model.head.weight._local_tensor)]
    assert ours() and twinshard.report(model).memory_bytes["resident weights"]
    del model, optimizer, tensors
    gc.collect()
    time.sleep(0.1)
    assert not [storage for storage in storages if storage() is not None]
    assert not ours()


def test_deleting_the_model_frees_its_buffers_and_threads():
    with Pool(2) as pool:
        pool.run(_check_deletion)
