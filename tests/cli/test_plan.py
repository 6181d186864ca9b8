import json
import re
from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

import twinshard
from tests.pool import DEVICE, run
from twinshard.cli.main import main
from twinshard.comm.links import Link
from twinshard.engine.runtime.hooks import state_of
from twinshard.hf.loss import chunked_loss
from twinshard.plan.choices import Plan
from twinshard.plan.hardware import GPUS
from twinshard.plan.memory import static_bytes
from twinshard.plan.planner import choose_plan
from twinshard.plan.simulator import simulate
from twinshard.tuning.configs import find_shape
from twinshard.tuning.dry_run import Batch, profile
from twinshard.tuning.estimate import estimate
from twinshard.tuning.traffic import Sharding

TINY = {
    "model_type": "llama",
    "vocab_size": 1001,
    "hidden_size": 384,
    "intermediate_size": 1031,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
A100 = GPUS["a100"]


def _shape(**changes):
    return AutoConfig.for_model(**TINY | changes)


@cache
def _llama_70b():
    return profile(find_shape("llama3-70b"), Batch(seq_len=2048, chunked_loss=chunked_loss))


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(TINY))
    return path


def _plan(capsys, *argv):
    status = main(["plan", *map(str, argv)])
    return status, *capsys.readouterr()


def _train(tied, options):
    model = AutoModelForCausalLM.from_config(_shape(tie_word_embeddings=tied))
    with mock.patch("twinshard.comm.transport.link_type", return_value=Link):  # the link that GPUs use
        twinshard.shard(model, memory_budget="2GiB", **options)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.ones(2, 19, dtype=torch.long, device=DEVICE)
    for _ in range(3):
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
    return state_of(model).engine.observer.workload, twinshard.report(model)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's kernels save slightly different tensors")
@pytest.mark.parametrize(
    ("num_ranks", "tied", "options"),
    [
        (1, False, {}),
        (2, True, {}),
        (3, False, {"param_dtype": torch.bfloat16, "route": "grouped"}),
        (2, False, {"route": "flat", "gather_dtype": torch.float8_e4m3fn, "reduce_dtype": torch.bfloat16}),
        (4, False, {"param_dtype": torch.bfloat16, "ranks_per_host": 2}),
    ],
)
def test_sizes_are_those_of_a_real_run(num_ranks, tied, options):
    measured, report = run(num_ranks, _train, tied, options)[0]
    options = dict(options)
    batch = Batch(seq_len=19, num_rows=2, dtype=options.pop("param_dtype", torch.float32), on_cpu=True)
    hardware = replace(A100, cluster=replace(A100.cluster, ranks_per_host=options.pop("ranks_per_host", 8)))
    model = profile(_shape(tie_word_embeddings=tied), replace(batch, chunked_loss=None))
    estimated = estimate(model, hardware, Sharding(num_ranks=num_ranks, **options))

    assert estimated.ranks_per_host == measured.ranks_per_host
    assert estimated.head_activation_bytes == pytest.approx(measured.head_activation_bytes, rel=0.01)
    for ours, theirs in zip(estimated.groups, measured.groups, strict=True):
        for name in ("name", "kind", "num_buckets", "weight_bytes", "gradient_bytes", "gradient_shard_bytes"):
            assert getattr(ours, name) == getattr(theirs, name), name
        for name in ("input_bytes", "cheap_bytes", "activation_bytes"):
            assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=0.01), name
    held = static_bytes(estimated, report.plan)
    assert held.keys() & report.memory_bytes.keys() >= {"shards", "optimizer state", "resident weights"}
    for kind in held.keys() & report.memory_bytes.keys():
        assert held[kind] == pytest.approx(report.memory_bytes[kind], rel=0.01), kind


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_flops_are_those_that_torch_counts_on_real_weights(kind):
    shape = _shape(model_type=kind, hidden_size=48, intermediate_size=64, attn_implementation="eager")
    parts = profile(shape, Batch(seq_len=19, dtype=torch.float32, chunked_loss=None))
    model, tokens = AutoModelForCausalLM.from_config(shape), torch.ones(1, 19, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    flops = sum(part.forward.flops + part.backward.flops for part in (*parts.blocks, parts.outside))
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert parts.num_parameters == sum(parameter.numel() for parameter in model.parameters())


def test_a_llama_block_follows_its_formula():
    model, weights, attention = _llama_70b(), 855_638_016, 2 * 2048 * 2048 * 8192
    assert model.num_parameters == 70_553_706_496
    assert model.blocks[40].forward.flops == 2 * 2048 * weights + attention
    assert model.blocks[40].backward.flops == 4 * 2048 * weights + 2.5 * attention
    assert model.blocks[40].replay.flops == model.blocks[40].forward.flops - 2 * 2048 * 8192 * 28672
    assert model.blocks[40].cheap_replay.flops == attention


def test_experts_cost_only_the_tokens_that_they_get():
    def block_flops(**experts):
        return profile(
            _shape(model_type="mixtral", intermediate_size=1024, **experts),
            Batch(seq_len=64, chunked_loss=chunked_loss),
        ).blocks[-1]

    one, two = (block_flops(num_local_experts=8, num_experts_per_tok=count).forward.flops for count in (1, 2))
    assert two - one == 2 * 64 * 3 * 384 * 1024


def test_the_chunked_loss_never_holds_the_logits():
    def head_bytes(chunked):
        return sum(
            profile(_shape(vocab_size=100_000), Batch(seq_len=8192, chunked_loss=chunked)).outside.sizes.values()
        )

    assert head_bytes(chunked_loss) < 4 * 8192 * 100_000 / 4 and head_bytes(None) > 3 * 4 * 8192 * 100_000


@pytest.mark.parametrize(
    ("options", "gathered", "reduced"),
    [
        ({}, 2 * 31 / 32, 4 * 31 / 32),
        ({"reduce_dtype": torch.bfloat16}, 2 * 31 / 32, 2 * 31 / 32),
        ({"gather_dtype": torch.float8_e4m3fn}, (1 + 4 / 128) * 31 / 32, 4 * 31 / 32),
        ({"route": "flat"}, 2, 2 * 8 * 31 / 32),  # an all-to-all across hosts
    ],
)
def test_a_slow_network_carries_the_bytes_of_each_route(options, gathered, reduced):
    slow = replace(A100, cluster=replace(A100.cluster, host_gbps=8e-3))  # a megabyte a second
    block = estimate(_llama_70b(), slow, Sharding(num_ranks=256, **options)).blocks[0]
    assert block.gather_seconds == pytest.approx(855.6 * gathered, rel=0.01)
    assert block.reduce_seconds == pytest.approx(855.6 * reduced, rel=0.01)
    assert block.regather_seconds < 0.1


def test_replicas_of_one_host_cross_the_network_only_to_average():
    slow = replace(A100, cluster=replace(A100.cluster, host_gbps=8e-3))
    block = estimate(_llama_70b(), slow, Sharding(num_ranks=32, num_replicas=4)).blocks[0]
    assert block.gather_seconds + block.reduce_seconds < 0.1
    assert block.average_seconds == pytest.approx(855.6 * 4 * 2 * 3 / 4, rel=0.01)


def test_the_report_shows_the_engines_plan(capsys, tmp_path):
    status, out, _ = _plan(capsys, "llama3-70b", "--gpus", 256, "--gpu", "A100", "--save-plan", tmp_path / "plan.json")
    workload = estimate(_llama_70b(), A100, Sharding(num_ranks=256))
    plan = choose_plan(workload, int(0.9 * A100.memory_bytes))
    seconds = simulate(workload, plan).seconds
    assert status == 0 and Plan.load(tmp_path / "plan.json") == plan
    assert re.search(r"fits +yes", out) and re.search(r"bottleneck +compute", out) and "host-local" in out
    mfu = (6 * 69_501_714_432 + 12 * 80 * 8192 * 2048) * 2048 / 312e12 / seconds
    assert f"{seconds:.3f} s, {256 * 2048 / seconds:,.0f} tokens/s, MFU {mfu:.1%}" in out


@pytest.mark.parametrize(
    ("argv", "bottleneck"),
    [
        ([], "compute"),
        (["--fabric-gbps", 1], "the links within the host"),
        (["--gpus", 16, "--host-gbps", 1], "the network"),
        (["--recompute", 5, "--tflops", 1], "memory"),
    ],
)
def test_it_names_the_bottleneck(capsys, config, argv, bottleneck):
    assert re.search(f"bottleneck +{bottleneck}", _plan(capsys, config, "--sequences", 8, *argv)[1])


def test_a_job_that_does_not_fit_names_the_budget_that_would(capsys, config, tmp_path):
    status, out, error = _plan(capsys, config, "--memory-budget", "20MiB", "--save-plan", tmp_path / "plan.json")
    assert status == 1 and re.search(r"fits +no", out) and "MFU" not in out and not (tmp_path / "plan.json").exists()
    assert _plan(capsys, config, "--memory-budget", re.search(r"would is (\w+)", error)[1])[0] == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--gpus", 1], "768.0 MiB"),
        (["--gpus", 8], "4.2 GiB"),  # one communicator, and seven peers of an all-to-all
        (["--gpus", 32, "--replicas", 2], "5.6 GiB"),  # and three more communicators
        (["--gpus", 8, "--gpu", "l40s"], "1.2 GiB"),
    ],
)
def test_a_plan_leaves_room_for_cuda_and_nccl(capsys, config, options, expected):
    assert re.search(f"CUDA and NCCL +{expected}", _plan(capsys, config, *options)[1])


@mock.patch("twinshard.tuning.traffic.estimate_overhead_bytes", lambda *_, **__: 0)  # so that the peak is in MiB
def test_the_picture_and_the_trace_show_the_reported_step(capsys, config, tmp_path):
    files = ["--picture", tmp_path / "step.png", "--trace", tmp_path / "step.json"]
    status, out, _ = _plan(capsys, config, "--gpus", 32, "--replicas", 2, "--accumulate", 2, "--host-local", 3, *files)
    assert status == 0 and (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert {event["cat"] for event in slices} >= {"forward", "backward", "gather", "regather", "reduce", "average"}
    for stream in (1, 2):
        lane = [event for event in slices if event["tid"] == stream]
        assert len(lane) > 10 and all(one["ts"] + one["dur"] <= other["ts"] for one, other in pairwise(lane))
    assert re.search(rf"step +{max(event['ts'] + event['dur'] for event in slices) / 1e6:.3f} s", out)
    peak_bytes = max(sum(event["args"].values()) for event in events if event["ph"] == "C")
    assert f"{peak_bytes / 2**20:.1f} MiB at the peak" in out


def test_a_config_is_read_however_it_was_saved(capsys, config):
    clean = _plan(capsys, config)
    text = json.dumps(dict(reversed(TINY.items())), indent=2).replace("\n", "\r\n")
    config.write_bytes(text.encode("utf-8-sig"))
    assert _plan(capsys, config) == clean


def test_a_name_stays_text(capsys, tmp_path):
    (path := tmp_path / "$\\x$\x1b[2J.json").write_text(json.dumps(TINY))
    status, out, _ = _plan(capsys, path, "--picture", tmp_path / "step.svg")
    assert status == 0 and "\x1b" not in out + (tmp_path / "step.svg").read_text()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--gpus", 12], "hosts of 8"),
        (["--replicas", 3], "3 replicas"),
        (["--memory-budget", "lots"], "memory_budget cannot be"),
        (["--memory-budget", "1TiB"], "more than one h100 has"),
        (["--recompute", 6], "--recompute is 6, but only 5 blocks"),
        (["--host-local", 1], "several hosts"),
        (["--plan", "missing.json"], "is not a plan"),
        (["--plan", "missing.json", "--resident", 0], "only one"),
        (["--picture", "step.doc"], r"\.png"),
        (["--trace", "missing/step.json"], "cannot write"),
    ],
)
def test_bad_options_are_explained(capsys, config, argv, message):
    status, _, error = _plan(capsys, config, *argv)
    assert status == 1 and re.search(message, error)
