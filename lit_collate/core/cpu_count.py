"""How many CPU cores this process may use."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # v2, and v1


def usable_cores(ranks: int = 1) -> int:
    """Of one of the ``ranks`` on this machine: by its affinity, SLURM and a container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    per_task = _from_environment("SLURM_CPUS_PER_TASK")
    if per_task is not None:
        cores = min(cores, per_task)
    # srun starts each rank as a task with cores of its own. One task's ranks share its cores.
    is_own_task = (
        per_task is not None
        and (_from_environment("SLURM_NTASKS") or ranks) >= ranks
        and "LOCAL_WORLD_SIZE" not in os.environ  # as torchrun sets it
    )
    own = cores if is_own_task else cores // ranks
    quota = _quota()
    return max(1, own if quota is None else min(own, quota if is_own_task else quota // ranks))


def _from_environment(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _quota() -> int | None:
    for names in _QUOTA_FILES:
        try:
            quota, period = map(
                int, " ".join((_CGROUP / name).read_text() for name in names).split()
            )
        except (OSError, ValueError):  # no such cgroup, or its quota is "max"
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None
