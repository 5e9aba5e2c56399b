"""Interleaved timing: on a noisy machine, only ratios within one run mean anything."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key")


def seconds_by_round(
    jobs: Mapping[Key, Callable[[], object]], rounds: int
) -> dict[Key, list[float]]:
    seconds: dict[Key, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def median_seconds(jobs: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
    """Run each job once to warm up, and then once in each round."""
    seconds = seconds_by_round(jobs, 1 + rounds)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def drain(items: Iterable[object]) -> None:
    for _ in items:
        pass


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in itertools.chain([(), header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |" if row else "", flush=True)
