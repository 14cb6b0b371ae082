"""Read the limits on memory and CPU time that Linux control groups, of version 1 or 2, put on this process.

A limit on any ancestor binds too, so each function takes the least over all the groups that it can see.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC_SELF = Path("/proc/self")


def available_memory() -> int | None:
    """Return the bytes that can be allocated before a group's limit is reached, or `None` if no group has one."""
    sizes = []
    for group in _groups("memory"):
        stat = {name: int(value) for name, value in map(str.split, _read(group / "memory.stat").splitlines())}
        reclaimable: tuple[str, ...]
        v2_limit = _number(group / "memory.max")
        v1_limit = _number(group / "memory.limit_in_bytes")
        if v2_limit:
            limit = v2_limit
            usage = _number(group / "memory.current")
            reclaimable = ("active_file", "inactive_file", "slab_reclaimable")
        elif v1_limit:
            inherited_limit = stat.get("hierarchical_memory_limit", v1_limit)  # of ancestors that a container hides
            limit = min(v1_limit, inherited_limit)
            usage = _number(group / "memory.usage_in_bytes")
            reclaimable = ("total_active_file", "total_inactive_file")
        else:
            continue
        # The kernel drops page cache before it kills. These counts leave out shared memory, which it cannot drop.
        held = max(usage - sum(stat.get(name, 0) for name in reclaimable), 0)
        sizes.append(max(limit - held, 0))
    return min(sizes, default=None)


def cpu_quota() -> float | None:
    """Return how many CPUs' worth of time the process may use, or `None` if no group has a quota."""
    quotas = []
    for group in _groups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota = _read(group / "cpu.cfs_quota_us")
            period = _read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():  # no quota is spelt "max" or "-1"
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of its ancestors, in each hierarchy that may hold `controller`."""
    memberships = {}  # by the type of file system
    for line in _read(PROC_SELF / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)

    for line in _read(PROC_SELF / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        options = file_system.rpartition(" ")[2].split(",")
        if kind not in memberships or (kind == "cgroup" and controller not in options):
            continue
        root, mount_point = mount.split(" ")[3:5]
        own = PurePosixPath()  # a container may have its own group mounted under another name
        if memberships[kind].is_relative_to(root):
            own = memberships[kind].relative_to(root)
        for group in (own, *own.parents):
            yield Path(mount_point, group)


def _read(path: Path) -> str:
    """Return a kernel file's text, or nothing where this system or group lacks it."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _number(path: Path) -> int:
    """Return the number in a kernel file, or 0 if it is absent or says "max"."""
    text = _read(path)
    return int(text) if text.isdecimal() else 0
