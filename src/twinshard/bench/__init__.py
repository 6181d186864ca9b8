"""Races twinshard against FSDP, on real ranks or on one emulated rank of a large job."""

from collections.abc import Iterator
from typing import Any

from twinshard.bench.config import BenchConfig
from twinshard.bench.results import table

__all__ = ["BenchConfig", "run", "table"]


def run(config: BenchConfig) -> Iterator[dict[str, Any]]:
    """Yield the result of each race, in the types of JSON. Every rank must call it."""
    from twinshard.bench import emulation, race  # transformers is slow to import, and a launcher needs none.

    return emulation.emulate(config) if config.emulate else iter([race.race(config)])
