"""Where a save goes. It is built aside and takes its place in one step, so a kill leaves the old one or the new."""

import ctypes
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from litgen.errors import LitgenError
from litgen.source import BPE_FILES, MANIFEST, Source
from litgen.source.remote import file_system, is_url, remote_errors, without_secrets

# All that a save may hold besides its weights. Any other file in its folder is the user's.
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *BPE_FILES,
    "chat_template.jinja",
    "prompt_style.yaml",
    "generation_config.json",
)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap(first: Path, second: Path) -> None:
    """Python has no call that exchanges two folders at once."""
    system, names, swap = ctypes.CDLL(None, use_errno=True), (bytes(first), bytes(second)), 2
    here = -100  # AT_FDCWD
    if (
        system.renamex_np(*names, swap)
        if sys.platform == "darwin"
        else system.renameat2(here, names[0], here, names[1], swap)
    ):
        reason = os.strerror(ctypes.get_errno())
        raise LitgenError(
            f"The file system of {second} cannot replace a folder in one step ({reason}). Save to a new one."
        )


def _check_replaceable(name: str, present: set[str], overwrite: bool) -> None:
    if MANIFEST not in present:
        raise LitgenError(f"{name} holds files and is not a checkpoint that litgen saved. Choose another output.")
    if not overwrite:
        raise LitgenError(f"{name} holds a checkpoint already. Choose another output, or overwrite it.")


class Destination:
    """A local folder. Files are written to `draft`."""

    def __init__(self, output: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object]) -> None:
        """`inputs` are the paths and URLs that the save must not touch."""
        self._folder = folder = Path(output).expanduser().resolve()
        self.name, self.extras = str(output), dict[str, str]()
        for given in inputs:
            if isinstance(given, str | os.PathLike) and Path(given).expanduser().resolve().is_relative_to(folder):
                raise LitgenError(f"The output {output} holds {given}, which the save needs. Choose another output.")
        if folder.exists() and not folder.is_dir():
            raise LitgenError(f"The output {output} is a file. It must be a folder.")
        if present := set(os.listdir(folder) if folder.exists() else ()):
            _check_replaceable(self.name, present, overwrite)
            if others := present - {MANIFEST, *_TEXT_FILES, *Source(folder).weight_files()}:
                raise LitgenError(f"Overwriting {output} would lose {', '.join(sorted(others))}. Move that out first.")
        self._replaces = bool(present)
        folder.parent.mkdir(parents=True, exist_ok=True)
        self.draft = folder.with_name(f".{folder.name}.saving-{secrets.token_hex(4)}")
        self.draft.mkdir()

    def finished(self, path: Path) -> None:
        path.chmod(self.draft.stat().st_mode & 0o666)  # safetensors makes its files private
        _sync(path)

    def publish(self, manifest: str) -> None:
        (self.draft / MANIFEST).write_text(manifest)
        self.finished(self.draft / MANIFEST)
        _sync(self.draft)
        _swap(self.draft, self._folder) if self._replaces else self.draft.rename(self._folder)
        _sync(self._folder.parent)

    def close(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)


class Bucket(Destination):
    """Each file is uploaded as it is finished, and the manifest last. Over an old save, they go in a new subfolder."""

    def __init__(self, output: str, overwrite: bool, inputs: Iterable[object]) -> None:
        self._system = file_system(output, writing=True)
        self._base = output.rstrip("/")
        self.name = without_secrets(output)
        if any(f"{given}/".startswith(f"{self._base}/") for given in inputs):
            raise LitgenError(f"The output {output} holds files that the save needs. Choose another output.")
        with remote_errors(f"list {self.name}"):
            present = {path.rpartition("/")[2] for path in self._system.find(f"{self._base}/")}
        self._old: list[str] = []
        self._uploaded: list[str] = []
        self.extras = {}
        if MANIFEST in present:
            _check_replaceable(self.name, present, overwrite)
            old = Source(self._base)
            folder = "/".join(filter(None, [self._base, (old.manifest or {}).get("folder")]))
            text_files = [file for file in _TEXT_FILES if file in old]
            self._old = [f"{folder}/{file}" for file in (*text_files, *old.weight_files())]
        elif present and not (overwrite and all(file.startswith("model-rank-") for file in present)):  # a killed save's
            _check_replaceable(self.name, present, overwrite)
        if present:
            self.extras["folder"] = f"save-{secrets.token_hex(4)}"
        self.draft = Path(tempfile.mkdtemp(prefix="litgen-"))

    def finished(self, path: Path) -> None:
        self._uploaded.append("/".join([self._base, *self.extras.values(), path.name]))
        with remote_errors(f"write to {self.name}"):
            self._system.put_file(str(path), self._uploaded[-1])
        path.unlink()

    def publish(self, manifest: str) -> None:
        self._uploaded = []  # if the answer is lost, the manifest may have arrived all the same
        with remote_errors(f"write to {self.name}"):
            self._system.pipe_file(f"{self._base}/{MANIFEST}", manifest.encode())
        self._uploaded = self._old

    def close(self) -> None:
        super().close()
        for url in self._uploaded:
            with suppress(Exception):  # what is left over does no harm
                self._system.rm_file(url)


def open_destination(output: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object]) -> Destination:
    return Bucket(str(output), overwrite, inputs) if is_url(output) else Destination(output, overwrite, inputs)
