"""Only the rows of `loaders` that the README quotes, and DALI."""

from pathlib import Path

from benchmarks import loaders


def run(data: Path, scratch: Path, rounds: int) -> None:
    loaders.run(data, scratch, rounds, loaders.HEADLINE)
