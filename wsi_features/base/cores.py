"""How many cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Count the cores of the affinity mask, cut down to the tightest CPU quota of this process's cgroups."""
    cores = _allotted_cores()
    for group in _cpu_groups(membership):
        version_2 = [cgroups / group / "cpu.max"]
        version_1 = [cgroups / "cpu" / group / "cpu.cfs_quota_us", cgroups / "cpu" / group / "cpu.cfs_period_us"]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join(file.read_text() for file in files)
                quota, period = (int(word) for word in text.split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def _allotted_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cpu_groups(membership: Path) -> set[Path]:
    """Find the cgroups that may limit this process's CPU time: those it is in, and all above them."""
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                groups.add(group)
                groups.update(group.parents)
    return groups
