"""`twinshard bench`: the contenders train alike, the link's model adds up, and the emulation keeps to its limit."""

import gc
import json
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.pool import DEVICE, PLAIN_BACKEND, Pool, run
from twinshard import TwinshardError
from twinshard.bench.config import CONTENDERS
from twinshard.bench.contenders import BY_NAME
from twinshard.bench.emulation import emulate
from twinshard.bench.race import Benchmark, Trial, disagreements, race
from twinshard.bench.results import table
from twinshard.bench.stub import emulated_ranks
from twinshard.cli.bench import parse
from twinshard.plan.choices import Plan
from twinshard.plan.network import Cluster
from twinshard.tuning.configs import find_shape

SHAPE = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 131,
}
BRIEF = ["--tokens", "16", "--rounds", "1", "--warm-up", "1", "--steps", "1"]
CLUSTER = Cluster(ranks_per_host=4, host_gbps=8, fabric_gbps=80, host_us=10, fabric_us=1)


def _save(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SHAPE | changes))
    return str(folder / "config.json")


@pytest.fixture(scope="module")
def alone():
    """A process without a process group, which an emulation needs."""
    with Pool(1) as pool:
        pool.run(dist.destroy_process_group)
        yield lambda function, *args: pool.run(function, *args)[0]


def _race(argv):
    return race(parse(argv))


def _emulate(argv):
    return next(emulate(parse(argv)))


@pytest.mark.parametrize(
    ("num_ranks", "changes", "options"),
    [
        (3, {}, "--dtype float32 --accumulate 2 --recompute 2 --resident 1"),
        (2, {"tie_word_embeddings": True}, "--dtype bfloat16"),
    ],
)
def test_all_contenders_train_alike(tmp_path, num_ranks, changes, options):
    argv = ["--model", _save(tmp_path, **changes), "--run", ",".join(CONTENDERS), *BRIEF, *options.split()]
    result = run(num_ranks, _race, argv, backend=PLAIN_BACKEND)[0]  # as the command starts its CPU ranks
    rows = result["contenders"]
    assert result["disagreements"] == []
    assert result["compared"] == [name for name in CONTENDERS if name != "floor"]
    assert rows["twinshard"]["losses"] == pytest.approx(rows["fsdp2"]["losses"], abs=1e-5 if num_ranks == 3 else 1e-2)
    assert result["speedups"]["twinshard"] == {
        peer: rows[peer]["seconds"] / rows["twinshard"]["seconds"] for peer in ("fsdp2", "fsdp2-tuned", "fsdp1")
    }
    if num_ranks == 3:
        assert {(row["blocks"]["recomputed"], row["blocks"]["resident"]) for row in rows.values()} == {(2, 1), (2, 0)}
    assert "x fsdp2, " in table(result) and "x fsdp2-tuned, " in table(result)


@pytest.mark.parametrize(
    ("losses", "norms", "found"),
    [
        ([5, 4], [2, 9], None),
        ([5, 4.01], [2, 1], "twinshard has a loss of 4.01 where fsdp2 has 4"),
        ([5, float("nan")], [2, 1], "twinshard has a loss of nan where fsdp2 has 4"),
        ([5, 4], [4, 2], "twinshard has a gradient norm of 4 where fsdp2 has 2"),
    ],
)
def test_a_wrong_loss_or_scale_fails_the_race(losses, norms, found):
    theirs = Trial(Plan(()), [1], [5, 4], [2, 1])
    trials = {"twinshard": [replace(theirs, losses=losses, gradient_norms=norms)], "fsdp2": [theirs]}
    assert disagreements(trials, 1e-4) == [found] * bool(found)


def test_the_command_starts_its_ranks_and_writes_json(tmp_path):
    options = ["--model", _save(tmp_path), "--run", "twinshard,fsdp2-tuned", "--json", tmp_path / "out.json", *BRIEF]
    done = subprocess.run([sys.executable, "-m", "twinshard", "bench", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [result] = json.loads((tmp_path / "out.json").read_text())
    assert done.stdout == table(result) + "\n"
    assert "losses and gradient norms agree" in done.stdout


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("--run fsdp3", "expected some of twinshard"),
        ("--tokens 0", "--tokens"),
        ("--recompute -1", "a number of blocks"),
        ("--memory-budget lots", "a size such as"),
        ("--fit 1GiB", "--fit needs --emulate"),
        ("--emulate --model small", "needs a number of ranks"),
        ("--emulate 8 --ranks 2", "leave out --ranks"),
        ("--json /no/such/folder/out.json", "cannot write"),
    ],
)
def test_bad_options_are_named(argv, cause):
    with pytest.raises(TwinshardError, match=cause):
        parse(argv.split())


def test_a_config_is_read_as_editors_save_it(tmp_path):
    text = json.dumps(SHAPE, indent=1, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert find_shape(str(tmp_path)).intermediate_size == 160
    with pytest.raises(TwinshardError, match="Pass a causal language model"):
        find_shape(_save(tmp_path, model_type="vit"))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(TwinshardError, match="model_type"):
        find_shape(str(tmp_path))


@pytest.mark.parametrize(
    ("pattern", "num_ranks", "num_hosts", "seconds", "inter_host_bytes"),
    [
        ("ring", 4, 1, 0.06 + 3e-6, 0),
        ("ring", 8, 2, 0.7 + 16e-6, 7e8),  # one ring, with the host's whole network
        ("ring", 2, 2, 1.6 + 10e-6, 16e8),  # four rings side by side
        ("all-to-all", 8, 2, 1.6 + 10e-6, 16e8),  # all peers at once, so one hop
        ("all-to-all", 4, 1, 0.06 + 1e-6, 0),
        ("all-to-all", 1, 1, 0, 0),
        ("tree", 8, 2, 1.4 + 26e-6, 14e8),
        ("ring", 1, 1, 0, 0),
    ],
)
def test_the_cost_of_800_megabytes(pattern, num_ranks, num_hosts, seconds, inter_host_bytes):
    assert CLUSTER.cost(pattern, 800_000_000, num_ranks, num_hosts) == pytest.approx((seconds, inter_host_bytes))


def test_small_messages_among_one_rank_of_each_host_take_few_hops():
    sending = 4 * 63 * 16e-9  # four groups side by side, and 16 bytes from each rank
    assert CLUSTER.cost("ring", 64 * 16, 64, 64).seconds == pytest.approx(sending / 0.75 + (6 * 10 + 64 * 2.8) * 1e-6)
    assert CLUSTER.cost("ring", 64 * 10**6, 64, 64).seconds == pytest.approx(4 * 63e-3 + 63 * 10e-6)


def _use_the_stub():
    with emulated_ranks(8, replace(CLUSTER, host_us=50_000)) as link:
        host, across = (dist.new_group(ranks, use_local_synchronization=True) for ranks in ([0, 1, 2, 3], [0, 4]))
        whole = torch.arange(12, dtype=torch.float32, device=DEVICE)
        host.allgather_into_tensor_coalesced([whole], [whole[:3]])
        assert whole.tolist() == [0, 1, 2] * 4
        across.allgather_into_tensor_coalesced([whole, whole], [whole[:6], whole[:6]])
        assert link.costs == [link.cluster.cost("ring", 48, 4, 1), *[link.cluster.cost("ring", 48, 2, 2)] * 2]

        callers = [threading.Thread(target=dist.broadcast, args=(whole, 0, group)) for group in (across, None)]
        start = time.perf_counter()
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start


def test_groups_between_hosts_share_one_wire(alone):
    assert alone(_use_the_stub) > 0.09  # a busy machine only makes it longer


def test_the_emulation_counts_what_each_contender_sends(alone, tmp_path):
    argv = ["--model", _save(tmp_path, vocab_size=32), "--emulate", "16", *BRIEF, "--recompute", "0"]
    result, with_copies = alone(_emulate, argv), alone(_emulate, [*argv, "--host-local", "all", "--run", "fsdp2-tuned"])
    rows = result["contenders"] | {"host-local": with_copies["contenders"]["fsdp2-tuned"]}
    sent = {name: row["inter_host_bytes"] / (15 / 16 * result["num_parameters"]) for name, row in rows.items()}
    # Two gathers in bf16 and a reduction in fp32. A copy within the host saves the second gather.
    assert [sent[name] for name in ("fsdp2", "fsdp2-tuned", "fsdp1")] == pytest.approx([8] * 3, rel=0.02)
    assert sent["host-local"] == pytest.approx(6, rel=0.02)
    assert sent["floor"] < 0.01 < sent["twinshard"] < sent["fsdp2"]
    assert all(None not in row["losses"] for row in rows.values())
    assert "EMULATED" in table(result) and "agree" not in table(result)


@pytest.mark.skipif(DEVICE == "cuda", reason="CUDA's allocator reserves more than these limits at once")
def test_each_contender_gets_the_best_settings_that_fit(alone, tmp_path):
    argv = ["--model", _save(tmp_path), "--emulate", "16", *BRIEF, "--sequences", "64", "--dtype", "float32"]

    def row(name, limit):
        return alone(_emulate, [*argv, "--run", name, "--fit", limit])["contenders"][name]

    tight = row("twinshard", "24MiB")
    assert 0 < tight["blocks"]["recomputed"] < 5 and tight["allocated_bytes"] <= 24 * 2**20
    assert row("fsdp2-tuned", "1GiB")["blocks"] == {"recomputed": 0, "resident": 5, "host-local": 0}
    assert row("fsdp2", "1MiB") is None


def _survivors_of_a_failed_backward(argv):
    def fail(gradient):
        raise torch.OutOfMemoryError

    def attempt(name):
        contender = BY_NAME[name](bench.blank_model(), bench.settings(4), bench.device)
        contender.step(bench.batches(0))
        list(contender.choices)[2].mlp.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
        with pytest.raises(torch.OutOfMemoryError), closing(contender):
            contender.step(bench.batches(1))
        shards = [p.detach().to_local() if isinstance(p, DTensor) else p for p in contender.trained]
        return [weakref.ref(shard.untyped_storage()) for shard in shards if shard.numel()]

    with emulated_ranks(8, CLUSTER):
        config = parse(argv)
        bench = Benchmark(config, config.model, torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device("cpu"))
        storages = {name: attempt(name) for name in CONTENDERS}
        while gc.collect():
            pass
        return [name for name, references in storages.items() if any(ref() is not None for ref in references)]


def test_a_trial_that_runs_out_of_memory_leaves_nothing_to_the_next(alone, tmp_path):
    assert alone(_survivors_of_a_failed_backward, ["--model", _save(tmp_path), *BRIEF]) == []
