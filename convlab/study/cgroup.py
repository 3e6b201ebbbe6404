"""Memory limits of Linux control groups, as containers, systemd and Slurm set them."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _MemoryInterface(NamedTuple):
    """The names under which a cgroup version reports memory."""

    limit_file: str
    usage_file: str
    reclaimable_statistic: str


_INTERFACES = {
    "cgroup": _MemoryInterface(
        "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
    ),
    "cgroup2": _MemoryInterface("memory.max", "memory.current", "inactive_file"),
}
"""By filesystem type: `cgroup` is version 1 and `cgroup2` is version 2."""


def read_cgroup_available_bytes(root: Path = Path("/")) -> float:
    """Return the bytes that this process can allocate before it reaches a cgroup memory limit.

    This is the minimum of limit − usage over its cgroup and that cgroup's ancestors, or infinity
    if none has a limit. `root` is the directory that contains `proc` and the cgroup mounts.
    """
    return min(
        (_read_available_bytes(*cgroup) for cgroup in _find_memory_cgroups(root)), default=math.inf
    )


def _find_memory_cgroups(root: Path) -> Iterator[tuple[Path, _MemoryInterface]]:
    """Yield the directory and interface of the process's cgroup and of each mounted ancestor."""
    cgroup_paths = {}
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            cgroup_paths["cgroup"] = PurePosixPath(path)
    for line in _read_text(root / "proc/self/mountinfo").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        mount_root, mount_point = mount_fields.split()[3:5]
        filesystem = filesystem_fields.split()[0]
        # A container may mount only its own subtree of the hierarchy, which `mount_root` names.
        if filesystem in cgroup_paths and cgroup_paths[filesystem].is_relative_to(mount_root):
            relative_path = cgroup_paths[filesystem].relative_to(mount_root)
            for ancestor in (relative_path, *relative_path.parents):
                yield root / mount_point.lstrip("/") / ancestor, _INTERFACES[filesystem]


def _read_available_bytes(directory: Path, interface: _MemoryInterface) -> float:
    """Return limit − usage for one cgroup. Inactive page cache is reclaimable, so is not usage."""
    limit_text = _read_text(directory / interface.limit_file).strip()
    if not limit_text.isdigit():  # "max", or a hierarchy without the memory controller
        return math.inf
    statistics = dict(map(str.split, _read_text(directory / "memory.stat").splitlines()))
    # Version 1 also reports the smallest limit of all ancestors, including unmounted ones.
    limit = min(int(limit_text), int(statistics.get("hierarchical_memory_limit", limit_text)))
    usage = int(_read_text(directory / interface.usage_file) or 0)
    return max(limit - usage + int(statistics.get(interface.reclaimable_statistic, 0)), 0)


def _read_text(path: Path) -> str:
    """Return the content of a kernel interface file, or "" if this system does not provide it."""
    try:
        return path.read_text("utf-8", errors="surrogateescape")
    except OSError:
        return ""
