"""Two hosts of two CPU ranks each, in network namespaces that a rate-limited veth joins, launched by torchrun.

    python benchmarks/hosts.py [bytes] [kill] [cut]

`bytes` compares gradients with the unsharded model's, and reads what crossed from the interface's counters.
`kill` and `cut` break a `twinshard train`, by killing a host or cutting the link, and compare the restarted run's
losses with an unbroken run's. It needs Linux with user namespaces, and iproute2. The exit status is 1 if one fails.
"""

import argparse
import copy
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from namespace import enter_network_namespace
from transformers import LlamaConfig, LlamaForCausalLM

import twinshard
from twinshard.api import start_ranks
from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.shapes import llama

ADDRESSES = ("10.0.0.1", "10.0.0.2")
NUM_BLOCKS, NUM_STEPS, TIMEOUT_SECONDS = 12, 60, 30
HOST_LOCAL = {"plan": Plan((BlockPlan(weights="host-local"),) * NUM_BLOCKS)}
OPTIONS = {
    "default": {},
    "host-local copies": HOST_LOCAL,
    "+ bf16 partial sums": HOST_LOCAL | {"reduce_dtype": torch.bfloat16},
    "+ fp8 gathers": HOST_LOCAL | {"reduce_dtype": torch.bfloat16, "gather_dtype": torch.float8_e4m3fn},
}
# FSDP2 moves 8 bytes for each parameter, and a ring of four ranks sends 3/4 of them out of each host.
RING_BYTES = 8 * 3 / 4


def sent_bytes():
    dist.barrier()
    return psutil.net_io_counters(pernic=True)["wire"].bytes_sent


def measure_bytes():
    """One rank's part."""
    start_ranks()
    torch.manual_seed(0)
    shape = llama(layers=NUM_BLOCKS, hidden=256, intermediate=768, heads=4, key_value_heads=4, vocab=512)
    blank = LlamaForCausalLM(LlamaConfig(**shape, use_cache=False))
    tokens = torch.randint(512, (1, 16), generator=torch.Generator().manual_seed(dist.get_rank()))
    whole = copy.deepcopy(blank)
    for parameter in whole.parameters():  # module buffers stay fp32, as under `param_dtype`
        parameter.data = parameter.data.bfloat16()
    whole(input_ids=tokens, labels=tokens).loss.backward()
    expected = torch.cat([parameter.grad.double().flatten() for parameter in whole.parameters()]) / 4
    dist.all_reduce(expected)
    for name, options in OPTIONS.items():
        model = twinshard.shard(copy.deepcopy(blank), param_dtype=torch.bfloat16, **options)
        before = sent_bytes()
        model(input_ids=tokens, labels=tokens).loss.backward()
        share = (sent_bytes() - before) / (RING_BYTES * len(expected))
        actual = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
        error = (actual - expected).norm() / expected.norm()
        assert error < 1e-6 or "reduce_dtype" in options, error
        if dist.get_rank() == 0:
            print(f"{name:22}{share:.2f}x the bytes of ideal rings for FSDP2, gradient error {error:.1e}")
    dist.destroy_process_group()


class Hosts:
    """A sleeping process holds each host's namespace."""

    def __init__(self, folder):
        self.folder, self.agents = folder, {}
        self.holders = [subprocess.Popen(["unshare", "--net", "sleep", "infinity"]) for _ in ADDRESSES]
        while any(psutil.Process(holder.pid).name() != "sleep" for holder in self.holders):
            time.sleep(0.01)
        self.run(0, f"ip link add wire type veth peer name wire netns {self.holders[1].pid}")
        for host, address in enumerate(ADDRESSES):
            self.run(host, f"ip address add {address}/24 dev wire")
            self.run(host, "tc qdisc add dev wire root tbf rate 1gbit burst 512kb latency 500ms")
            for device in ("lo", "wire"):
                self.run(host, f"ip link set {device} up")

    def inside(self, host):
        return ["nsenter", "--net", "--target", str(self.holders[host].pid)]

    def run(self, host, command):
        subprocess.run([*self.inside(host), *command.split()], check=True)

    def start(self, host, program):
        """As a scheduler would. The first host keeps the rendezvous."""
        torchrun = (
            f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --max-restarts 5 --local-addr {ADDRESSES[host]} "
            f"--rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}:29400 --rdzv-conf is_host={int(not host)},"
            "read_timeout=300"
        )
        with (self.folder / f"host-{host}.log").open("a") as log:
            self.agents[host] = psutil.Popen(
                [*self.inside(host), sys.executable, *torchrun.split(), *program],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def start_both(self, program):
        for host in (0, 1):
            (self.folder / f"host-{host}.log").write_text("")
            self.start(host, program)

    def finish(self):
        statuses = [agent.wait(timeout=180) for agent in self.agents.values()]
        assert statuses == [0, 0], f"{statuses}\n{self.log(0)}\n{self.log(1)}"

    def kill(self, host):
        if self.agents[host].poll() is None:
            for process in [self.agents[host], *self.agents[host].children(recursive=True)]:
                process.kill()

    def log(self, host):
        return (self.folder / f"host-{host}.log").read_text()

    def close(self):
        for host in self.agents:
            self.kill(host)
        for holder in self.holders:
            holder.kill()


def training(out):
    options = f"--steps {NUM_STEPS} --save-every 10 --batch-size 4 --seq-len 64 --sample-tokens 0"
    return ["-m", "twinshard", "train", *options.split(), "--timeout", str(TIMEOUT_SECONDS), "--out", str(out)]


def losses(out):
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def break_and_resume(hosts, how, expected):
    out = hosts.folder / how
    # With the store that torchrun shares by default, a host that starts anew never learns the others' address.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = str(int(how == "kill"))
    hosts.start_both(training(out))
    # Between two saves, because a save allows for a slow disk and outwaits `--timeout`.
    while not (out / "checkpoints/step-20/.metadata").exists() or (out / "metrics.jsonl").read_text().count("\n") < 23:
        assert all(agent.poll() is None for agent in hosts.agents.values()), hosts.log(0)
        time.sleep(0.02)
    ranks, start = [rank for agent in hosts.agents.values() for rank in agent.children()], time.monotonic()
    if how == "kill":
        hosts.kill(1)
    else:
        hosts.run(1, "ip link set wire down")
    while any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks):
        assert time.monotonic() - start < 200, f"some ranks hang\n{hosts.log(0)}\n{hosts.log(1)}"
        time.sleep(0.1)
    print(f"{how}: all ranks had ended after {time.monotonic() - start:.0f} s")
    for host in (0, 1):
        said = re.findall(r"[Rr]ank \d+ lost [^.:]*|A rank has died|Timed out waiting \w+", hosts.log(host))
        print(f"  host {host}: {said[0] if said else 'no error'}")
    hosts.run(1, "ip link set wire up")
    if how == "kill":
        hosts.start(1, training(out))
    hosts.finish()
    assert losses(out) == expected, "the losses differ from an unbroken run's"
    print(f"  {re.search('Resuming.*', hosts.log(0) + hosts.log(1))[0]}, with the losses of an unbroken run")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", default=["bytes", "kill", "cut"], help="default: all")
    trials = parser.parse_args().trials
    if unknown := set(trials) - {"bytes", "kill", "cut"}:
        parser.error(f"no trial is named {unknown.pop()!r}")
    enter_network_namespace()
    with tempfile.TemporaryDirectory() as folder, closing(Hosts(Path(folder))) as hosts:
        if "bytes" in trials:
            hosts.start_both([__file__])
            hosts.finish()
            print("\n".join(re.findall(".*ideal rings.*", hosts.log(0) + hosts.log(1))), flush=True)
        if breaks := [trial for trial in trials if trial != "bytes"]:
            hosts.start_both(training(hosts.folder / "unbroken"))
            hosts.finish()
            for how in breaks:
                break_and_resume(hosts, how, losses(hosts.folder / "unbroken"))


if __name__ == "__main__":
    measure_bytes() if "RANK" in os.environ else main()
