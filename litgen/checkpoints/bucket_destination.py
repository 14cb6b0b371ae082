"""Save to an s3:// prefix. Each file is uploaded as it is finished, and the manifest last.

A bucket has no locks. Each save keeps a journal there, which lists an object before it is uploaded or replaced, so a
later save can remove exactly what a killed one left. Only a save that finds the prefix empty writes to its top level;
any other uses a subfolder of its own, so no two saves ever write the same object.
"""

import json
import posixpath
import re
import socket
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from litgen.checkpoints.destination import USUAL_TEXT_FILES, Destination, ExistingSave, check_replaceable
from litgen.checkpoints.staging import STAGING_PREFIX, StagingDir, find_staging_dirs, is_in_use, remove_if_abandoned
from litgen.errors import LitgenError
from litgen.source import MANIFEST
from litgen.source.remote import file_system, remote_errors, without_secrets

_JOURNAL = re.compile(rf"{STAGING_PREFIX}[0-9a-f]{{8}}\.json")
_ABANDONED_AFTER = timedelta(days=1)  # without an upload, for a save on another machine


def _machine(temporary: Path) -> str:
    """Identify a machine's temporary folder. Saves that share it can see each other's locks."""
    status = temporary.stat()
    return f"{socket.gethostname()}:{status.st_dev}:{status.st_ino}"


def _is_save_without_manifest(files: set[str]) -> bool:
    names = {posixpath.basename(file) for file in files}
    weights = {name for name in names if name.startswith("model-rank-")}
    return bool(weights) and names - weights <= set(USUAL_TEXT_FILES)


class S3Destination(Destination):
    """A save to an s3:// prefix. `inputs` are the URLs that it must not touch."""

    def __init__(self, output: str, overwrite: bool, inputs: Iterable[object]) -> None:
        self._system = file_system(output, writing=True)
        self._base = output.rstrip("/")
        self._name = without_secrets(output)
        self._overwrite = overwrite
        if any(f"{given}/".startswith(f"{self._base}/") for given in inputs):
            raise LitgenError(f"The output {output} holds files that the save needs. Choose another output.")
        temporary = Path(tempfile.gettempdir())
        for staging_dir in find_staging_dirs(temporary, STAGING_PREFIX):
            remove_if_abandoned(staging_dir)
        self._staging = StagingDir(temporary, STAGING_PREFIX, 0o700)
        self.staging_dir = self._staging.path
        self._journal = f"{self.staging_dir.name}.json"
        self._journaled: set[str] = set()
        self._is_published = False
        try:
            with remote_errors(f"write to {self._name}"):
                self._write_journal()  # before we look, so of two saves at least one sees the other
                others = self._list() - {self._journal}
                self._folder = self.staging_dir.name.removeprefix("litgen-") if others else ""
                for journal in filter(_JOURNAL.fullmatch, others):
                    self._clean_up_if_abandoned(journal)
                self._check_output()
        except BaseException:
            self.close()
            raise

    def _url(self, file: str) -> str:
        return f"{self._base}/{file}"

    def _list(self) -> set[str]:
        prefix = self._base.partition("://")[2] + "/"
        paths = self._system.find(f"{self._base}/")
        return {path.removeprefix(prefix) for path in paths if path.startswith(prefix) and not path.endswith("/")}

    def _existing_files(self, present: set[str]) -> set[str]:
        """Return those of the objects that the published checkpoint uses."""
        if MANIFEST not in present:
            return set()
        return ExistingSave.read(self._base).files & present

    def _write_journal(self) -> None:
        journal = {"machine": _machine(self.staging_dir.parent), "files": sorted(self._journaled)}
        self._system.pipe_file(self._url(self._journal), json.dumps(journal).encode())

    def _check_output(self) -> None:
        """Refuse a prefix that holds anything but unfinished saves, or a save that may be overwritten."""
        present = self._list()
        for journal in list(filter(_JOURNAL.fullmatch, present)):
            present.remove(journal)
            try:
                present -= set(json.loads(self._system.cat_file(self._url(journal)))["files"])
            except FileNotFoundError:  # that save has just ended
                return self._check_output()
        if present and not (self._overwrite and _is_save_without_manifest(present)):
            check_replaceable(self._name, present, self._overwrite)

    def _clean_up_if_abandoned(self, journal: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            entries = json.loads(self._system.cat_file(self._url(journal)))
            if entries["machine"] == _machine(self.staging_dir.parent):
                is_abandoned = not is_in_use(self.staging_dir.with_name(journal.removesuffix(".json")))
            else:
                now = self._system.modified(self._url(self._journal))  # by the bucket's clock
                is_abandoned = now - self._system.modified(self._url(journal)) > _ABANDONED_AFTER
            if is_abandoned:
                self._clean_up(journal, set(entries["files"]))

    def _clean_up(self, journal: str, files: set[str]) -> None:
        """Remove those of a journal's objects that the published checkpoint does not use, and then the journal."""
        if files:
            self._abort_uploads(files)
            present = self._list()
            for file in (files & present) - self._existing_files(present):
                self._system.rm_file(self._url(file))
        self._system.rm_file(self._url(journal))

    def _abort_uploads(self, files: set[str]) -> None:
        """Drop the parts of unfinished uploads, which no listing shows but which are still stored."""
        bucket, prefix, _ = self._system.split_path(self._base)
        keys = {posixpath.join(prefix, file) for file in files}
        with suppress(OSError):  # it takes permissions of its own
            answer = self._system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in answer.get("Uploads", []):
                if upload["Key"] in keys:
                    self._system.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def finished(self, path: Path) -> None:
        file = posixpath.join(self._folder, path.relative_to(self.staging_dir))
        self._journaled.add(file)
        with remote_errors(f"write to {self._name}"):
            self._write_journal()
            self._system.put_file(str(path), self._url(file))
        path.unlink()

    def publish(self, manifest: dict[str, object]) -> None:
        if self._folder:
            manifest = manifest | {"folder": self._folder}
        with remote_errors(f"write to {self._name}"):
            present = self._list()
            missing = self._journaled - present
            if missing:
                raise LitgenError(f"Nothing was saved to {self._name}: {min(missing)} was removed during the save.")
            if MANIFEST in present:  # another save may have finished meanwhile
                check_replaceable(self._name, present, self._overwrite)
                self._journaled |= self._existing_files(present)
                self._write_journal()
            self.may_be_published = True
            self._system.pipe_file(self._url(MANIFEST), json.dumps(manifest).encode())
        self._is_published = True

    def close(self) -> None:
        # If its answer was lost, the manifest may still arrive. The next save finds out, and cleans up.
        if self._is_published or not self.may_be_published:
            with suppress(Exception):  # the journal stays for the next save
                self._clean_up(self._journal, self._journaled)
        self._staging.close()
