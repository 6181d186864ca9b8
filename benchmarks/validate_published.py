"""Fit three hardware constants to half of Yandex's published YaFSDP runs, and predict the other half.

    python benchmarks/validate_published.py

published_yafsdp.csv holds the figures from the README of https://github.com/yandex/YaFSDP (Apache-2.0):
80 GB A100s, and one sequence on each. It does not name the network, so that is fitted.
"""

import csv
import statistics
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from twinshard.plan.choices import BlockPlan, Plan
from twinshard.plan.hardware import GPUS, KernelCost
from twinshard.plan.operations import Topology
from twinshard.plan.simulator import simulate
from twinshard.tuning.configs import find_shape
from twinshard.tuning.dry_run import Batch, profile
from twinshard.tuning.estimate import estimate
from twinshard.tuning.traffic import Sharding

with Path(__file__).with_name("published_yafsdp.csv").open() as file:
    ROWS = list(csv.DictReader(file))


@cache
def profile_of(model, seq_len, chunked_loss=None):
    name = model.lower().replace(" ", "", 1).replace(" ", "-")
    return profile(find_shape(name), Batch(seq_len=seq_len, chunked_loss=chunked_loss))


def a100(matmul_efficiency, host_gbps, host_us):
    gpu = GPUS["a100"]
    cluster = replace(gpu.cluster, host_gbps=host_gbps, host_us=host_us)
    return replace(gpu, matmul_flops=gpu.peak_flops * matmul_efficiency, cluster=cluster)


def as_published(row, hardware, reduce_dtype=torch.float32):
    """The workload and plan of YaFSDP: flat buffers, one ring for each transfer, and by its default fp32 reductions."""
    num_ranks = int(row["gpus"])
    workload = estimate(profile_of(row["model"], int(row["tokens_per_gpu"])), hardware, Sharding(num_ranks=num_ranks))

    def ring(size_bytes):
        return hardware.cluster.cost("ring", size_bytes, num_ranks, num_ranks // 8).seconds

    def widen(size_bytes):  # it copies the gradients to an fp32 buffer on the communication stream
        return hardware.seconds(KernelCost(moved_bytes=3 * size_bytes)) * (reduce_dtype == torch.float32)

    groups = tuple(
        replace(
            group,
            num_buckets=1,
            gather_seconds=ring(group.weight_bytes),
            reduce_seconds=widen(group.weight_bytes) + ring(group.weight_bytes // 2 * reduce_dtype.itemsize),
        )
        for group in workload.groups
    )
    recomputed = int(row["recomputed_layers"])
    choices = [BlockPlan("all" if number < recomputed else "nothing") for number in range(len(workload.blocks))]
    return replace(workload, groups=groups, topology=Topology()), Plan(tuple(choices))


def errors(rows, constants, reduce_dtype=torch.float32):
    seconds = [simulate(*as_published(row, a100(*constants), reduce_dtype)).seconds for row in rows]
    return np.array(seconds) / [float(row["yafsdp_seconds"]) for row in rows] - 1


def fit(rows, reduce_dtype=torch.float32):
    """Least squares of the relative errors, by damped Gauss-Newton steps in the constants' logarithms."""
    point = np.log([0.7, 700, 20])
    for _ in range(12):
        now = errors(rows, np.exp(point), reduce_dtype)
        slopes = [(errors(rows, np.exp(point + 0.01 * axis), reduce_dtype) - now) / 0.01 for axis in np.eye(3)]
        point -= 0.7 * np.linalg.lstsq(np.transpose(slopes), now, rcond=None)[0].clip(-0.5, 0.5)
    return np.exp(point)


def describe(constants):
    return "{:.1%} of peak in matrix products, {:.0f} Gbit/s a host, {:.0f} us a hop".format(*constants)


def summarize(misses):
    return f"median {statistics.median(abs(misses)):.1%}, worst {max(abs(misses)):.1%}"


def main():
    held_out = np.zeros(len(ROWS))
    for name, first in (("odd", 0), ("even", 1)):
        constants = fit(ROWS[first::2])
        held_out[1 - first :: 2] = misses = errors(ROWS[1 - first :: 2], constants)
        print(f"Fitted on the {name} rows: {describe(constants)}. Error on the others: {summarize(misses)}")
    print(f"Each row held out once: {summarize(held_out)}")
    constants = fit(ROWS)
    print(f"Fitted on all rows, for the presets: {describe(constants)}. {summarize(errors(ROWS, constants))}")
    print("\n| model | GPUs | tokens | published | error when held out |\n| --- | --: | --: | --: | --: |")
    for row, error in zip(ROWS, held_out, strict=True):
        print(
            f"| {row['model']} | {row['gpus']} | {row['tokens_per_gpu']} | {row['yafsdp_seconds']} s | {error:+.1%} |"
        )


if __name__ == "__main__":
    main()
