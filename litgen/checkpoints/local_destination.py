"""Save to a local folder.

A new folder is built beside its place and renamed. One that exists is never replaced, so it keeps its permissions and
may be a mount point: the save is built in a subfolder, and takes effect when the manifest is replaced.
"""

import json
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from litgen.checkpoints.destination import Destination, ExistingSave, check_replaceable
from litgen.checkpoints.staging import (
    LOCK,
    STAGING_PREFIX,
    StagingDir,
    find_staging_dirs,
    is_in_use,
    remove_if_abandoned,
)
from litgen.errors import LitgenError
from litgen.source import MANIFEST


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    with suppress(PermissionError):  # a folder may be writable and not readable
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _sibling_prefix(folder: Path) -> str:
    return f".{folder.name}.saving-"


class _NewFolder(Destination):
    """An output that does not exist yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._new_parents = [parent for parent in folder.parents if not parent.exists()]
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            self._staging = StagingDir(folder.parent, _sibling_prefix(folder))
        except BaseException:
            _remove_empty(self._new_parents)
            raise
        self.staging_dir = self._staging.path

    def finished(self, path: Path) -> None:
        path.chmod(self.staging_dir.stat().st_mode & 0o666)  # safetensors makes its files private
        sync(path)

    def publish(self, manifest: dict[str, object]) -> None:
        (self.staging_dir / MANIFEST).write_text(json.dumps(manifest))
        self.finished(self.staging_dir / MANIFEST)
        sync(self.staging_dir)
        self.may_be_published = True
        try:
            self.staging_dir.rename(self._folder)
        except OSError:
            self.may_be_published = False
            raise
        (self._folder / LOCK).unlink(missing_ok=True)
        sync(self._folder.parent)

    def close(self) -> None:
        self._staging.close()
        _remove_empty(self._new_parents)


class _ExistingFolder(Destination):
    """An output that is empty or holds an earlier save. One save at a time may write to it."""

    def __init__(self, folder: Path, name: str, overwrite: bool) -> None:
        self._folder = folder
        self._name = name
        self._overwrite = overwrite
        self._status = folder.stat()
        self._keeps_staging = False
        self._staging = StagingDir(folder, STAGING_PREFIX, stat.S_IMODE(self._status.st_mode) | stat.S_IRWXU)
        self.staging_dir = self._staging.path
        try:
            # Ours is locked before we look, so of two saves at least one sees the other.
            if any(map(is_in_use, self._other_staging_dirs())):
                raise LitgenError(f"Another save is writing to {name}. Wait for it, or choose another output.")
            self._remove_abandoned_staging_dirs()
            self._files_to_replace()
            self._file_mode = self.staging_dir.stat().st_mode & self._status.st_mode & 0o666
            if (folder / MANIFEST).exists():
                self._file_mode &= (folder / MANIFEST).stat().st_mode
            self._copy_owner(self.staging_dir)
        except BaseException:
            self.close()
            raise

    def _other_staging_dirs(self) -> list[Path]:
        return [path for path in find_staging_dirs(self._folder, STAGING_PREFIX) if path != self.staging_dir]

    def _existing(self) -> ExistingSave:
        if (self._folder / MANIFEST).exists():
            return ExistingSave.read(self._folder)
        return ExistingSave()

    def _remove_abandoned_staging_dirs(self) -> None:
        published = self._existing().folder
        for staging_dir in self._other_staging_dirs():
            if staging_dir.name != published:
                remove_if_abandoned(staging_dir)

    def _files_to_replace(self) -> set[str]:
        """List the earlier save's files, and refuse a folder that holds anything else."""
        existing = self._existing()
        staging_dirs = {path.name for path in find_staging_dirs(self._folder, STAGING_PREFIX)} - {existing.folder}
        names = set(os.listdir(self._folder)) - staging_dirs - {"lost+found"}  # which a fresh volume has
        if not names:
            return set()
        check_replaceable(self._name, names, self._overwrite)
        owned = existing.files | existing.leftovers
        for file in (MANIFEST, LOCK):
            owned |= {file, os.path.join(existing.folder, file)}
        subfolders = {str(parent) for file in owned for parent in Path(file).parents}
        present = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            path = self._folder / name
            if name in subfolders and path.is_dir() and not path.is_symlink():
                pending += [f"{name}/{entry}" for entry in os.listdir(path)]
            else:
                present.add(name)
        others = present - owned
        if others:
            raise LitgenError(f"Overwriting {self._name} would lose {', '.join(sorted(others))}. Move that out first.")
        return present - {MANIFEST}

    def _copy_owner(self, path: Path) -> None:
        """Give a path the output's group and owner, as far as this user may."""
        with suppress(OSError):
            os.chown(path, -1, self._status.st_gid)
        with suppress(OSError):
            os.chown(path, self._status.st_uid, -1)

    def finished(self, path: Path) -> None:
        with suppress(PermissionError):  # some mounts fix every file's mode
            path.chmod(self._file_mode)
        sync(path)
        self._copy_owner(path)

    def _replace_manifest(self, manifest: dict[str, object]) -> None:
        path = self.staging_dir / MANIFEST
        path.write_text(json.dumps(manifest))
        self.finished(path)
        sync(self.staging_dir)
        sync(self._folder)
        was_published = self.may_be_published
        self.may_be_published = self._keeps_staging = True
        try:
            path.replace(self._folder / MANIFEST)
        except OSError:
            self.may_be_published = self._keeps_staging = was_published
            raise
        sync(self._folder)

    def publish(self, manifest: dict[str, object]) -> None:
        old = self._files_to_replace()
        paths = [path for path in self.staging_dir.rglob("*") if path.is_file() and path.name != LOCK]
        new = {str(path.relative_to(self.staging_dir)) for path in paths}
        self._replace_manifest(manifest | {"folder": self.staging_dir.name, "leftovers": sorted(old | new)})
        # The save is complete. If the rest fails, as it does without hard links, the files stay in the subfolder.
        with suppress(OSError):
            self._remove(old)
            self._link_into_output(new)
            self._replace_manifest(manifest)
            self._keeps_staging = False

    def _remove(self, files: set[str]) -> None:
        for file in files:
            (self._folder / file).unlink()
            _remove_empty(self._folder / parent for parent in Path(file).parents[:-1])

    def _link_into_output(self, files: set[str]) -> None:
        for file in files:
            target = self._folder / file
            if not target.parent.exists():
                target.parent.mkdir(stat.S_IMODE(self.staging_dir.stat().st_mode), parents=True)
                self._copy_owner(target.parent)
            target.hardlink_to(self.staging_dir / file)

    def close(self) -> None:
        self._staging.close(keep=self._keeps_staging)


def open_folder(output: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object]) -> Destination:
    """Begin a save to a local folder. `inputs` are the paths that it must not touch."""
    folder = Path(output).expanduser().resolve()
    for given in inputs:
        if isinstance(given, str | os.PathLike) and Path(given).expanduser().resolve().is_relative_to(folder):
            raise LitgenError(f"The output {output} holds {given}, which the save needs. Choose another output.")
    if folder.exists() and not folder.is_dir():
        raise LitgenError(f"The output {output} is a file. It must be a folder.")
    for staging_dir in find_staging_dirs(folder.parent, _sibling_prefix(folder)):
        remove_if_abandoned(staging_dir)
    if folder.exists():
        return _ExistingFolder(folder, str(output), overwrite)
    return _NewFolder(folder)
