"""The time of ``lit-collate check`` on ten images, in a new process, against ``import torch``."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import seconds_by_round, table
from lit_collate import generate_shapes

_TORCH = "import torch"


def _python(*arguments: str, cache: Path, is_cold: bool = False) -> None:
    folder = tempfile.mkdtemp(dir=cache.parent) if is_cold else str(cache)
    environment = {**os.environ, "LIT_COLLATE_CACHE": folder}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)


def run(data: Path, scratch: Path, rounds: int) -> None:
    given = generate_shapes(scratch / "given", train=6, val=2, test=2)
    automatic = shutil.copytree(given, scratch / "automatic", ignore=lambda *_: ["ImageSets"])
    python = partial(_python, cache=scratch / "cache")
    jobs = {_TORCH: partial(python, "-c", _TORCH)}
    for splits, folder in (("given splits", given), ("an automatic split", automatic)):
        for cache in ("cold", "warm"):
            check = partial(python, "-m", "lit_collate", "check", str(folder))
            jobs[f"check, {splits}, {cache} cache"] = partial(check, is_cold=cache == "cold")
    seconds_by_round(jobs, 1)  # to warm up
    seconds, rows = seconds_by_round(jobs, rounds), []
    for name, values in seconds.items():
        shares = [ours / torch for ours, torch in zip(values, seconds[_TORCH])]
        share = f"{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"
        rows.append((name, f"{statistics.median(values):.2f}", "" if name == _TORCH else share))
    table(("In a new process", "Seconds", "Share of torch's import"), rows)
