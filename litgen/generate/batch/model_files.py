"""The files of a job's checkpoint, tokenizer and adapters: their digests, and whether they change as it runs."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from litgen.errors import LitgenError
from litgen.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from litgen.source.remote import Remote


class _Stat(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # unlike mtime, a copy cannot set it back


def _stat(path: Path) -> _Stat | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return _Stat(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@dataclass
class _WatchedFile:
    source: Source
    name: str
    stat: _Stat | None
    digest: str | None = None


class ModelFiles:
    """Makes sure that the files which a job records are the ones that answer its rows."""

    def __init__(self) -> None:
        self._watched: dict[Path, _WatchedFile] = {}

    def watch(self, source: Source, names: Sequence[str]) -> dict[str, _WatchedFile]:
        """Note the state of those files that are on this machine. Call it before anything reads them."""
        if isinstance(source.store, Remote):
            return {}
        source.require(names)
        if source.on_hub:
            source.store.paths([name for name in names if name in source.store])  # one download, in parallel
        watched = {}
        for name in names:
            path = source.path(name)
            watched[name] = self._watched.setdefault(path, _WatchedFile(source, name, _stat(path)))
        return watched

    def digests(self, source: Source, names: Sequence[str]) -> dict[str, str]:
        """Digest files, and watch them from now on."""
        watched = self.watch(source, names)
        digests = {name: source.digest(name) for name in names}
        for name, file in watched.items():
            file.digest = digests[name]
        return digests

    def adapter_digests(self, adapter: Source) -> list[str]:
        """Digest an adapter's config and weights."""
        names = [name for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if name in adapter]
        return list(self.digests(adapter, names[:2]).values())

    def check_after_loading(self) -> None:
        """Raise an error if what was loaded may not be what was digested."""
        for path, file in self._watched.items():
            if _stat(path) != file.stat:
                raise LitgenError(f"{path} changed while the model was loading. Run the job again once it is settled.")

    def check_while_running(self) -> None:
        """Raise an error if a file was overwritten in place, since loaded weights may be mapped from it."""
        for path, file in list(self._watched.items()):
            stat = _stat(path)
            if stat == file.stat:
                continue
            if stat is None or file.stat is None or stat.inode != file.stat.inode:
                notice = f"{path} was removed or replaced. The job goes on with what it loaded, and needs it to resume."
                warnings.warn(notice, stacklevel=2)
                del self._watched[path]
            elif file.source.digest(file.name) == file.digest:
                file.stat = stat
            else:
                raise LitgenError(f"{path} changed while the job was running. Put it back, and run the job again.")
