"""A save to a local folder leaves things as it found them."""

import errno
import itertools
import os
import signal
import stat
from contextlib import closing
from pathlib import Path

import pytest

from litgen import LitgenError
from litgen.checkpoints.local_destination import open_folder
from litgen.checkpoints.writing import Writer
from litgen.cli.main import main
from litgen.source import Source

FILES = ["model-rank-0-part-0.safetensors", "tokenizer.json", "additional_chat_templates/rag.jinja"]
MANIFEST = {"format": 1, "config": {}, "weights": {}, "files": {FILES[0]: {}}, "text_files": FILES[1:]}
COMPLETE = {*FILES, "additional_chat_templates", "litgen.json"}


def fill(destination, text):
    for name in FILES:
        path = destination.staging_dir / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        destination.finished(path)


def save(output, text, overwrite=True):
    with closing(open_folder(output, overwrite, [])) as destination:
        fill(destination, text)
        destination.publish(MANIFEST)


def read(output):
    source = Source(output)
    (text,) = {source.path(name).read_text() for name in FILES}
    return text


def tree(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def in_child(work):
    """Run a function in a forked process, and return its exit code."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("mode", [0o700, 0o2750])
def test_the_folder_and_its_parent_are_untouched(tmp_path, mode):
    output = tmp_path / "volume"
    (output / "lost+found").mkdir(0o700, parents=True)
    if os.getuid() == 0:
        os.chown(output, 1234, 5678)
    output.chmod(mode)
    os.utime(tmp_path, ns=(0, 0))
    before = output.stat()
    for text in ("first", "second"):
        save(output, text)
        assert read(output) == text
        assert tree(output) == COMPLETE | {"lost+found"}
        assert (output.stat().st_ino, stat.S_IMODE(output.stat().st_mode)) == (before.st_ino, mode)
        for name in COMPLETE:
            status = (output / name).stat()
            assert not stat.S_IMODE(status.st_mode) & ~mode
            assert (status.st_uid, status.st_gid) == (before.st_uid, before.st_gid)
    assert tmp_path.stat().st_mtime_ns == 0


@pytest.mark.parametrize("start", ["absent", "empty", "saved"])
def test_a_kill_at_any_step(tmp_path, start):
    def killed_save(output, step):
        calls = itertools.count()

        def counted(function):
            def call(*args, **kwargs):
                if next(calls) == step:
                    os._exit(9)
                return function(*args, **kwargs)

            return call

        for name in ("mkdir", "rename", "replace", "link", "unlink", "rmdir", "fsync"):
            setattr(os, name, counted(getattr(os, name)))
        save(output, "new")

    for step in itertools.count():
        output = tmp_path / str(step) / "out"
        if start == "empty":
            output.mkdir(parents=True)
        if start == "saved":
            save(output, "old")
        status = in_child(lambda: killed_save(output, step))  # noqa: B023
        assert status in (0, 9)
        is_published = (output / "litgen.json").exists()
        if is_published or start == "saved":
            assert read(output) in ("old", "new")
        save(output, "next", overwrite=is_published)
        assert (read(output), tree(output), os.listdir(output.parent)) == ("next", COMPLETE, ["out"])
        if status == 0:
            break
    assert step > 8


def test_a_running_save_is_left_alone(tmp_path):
    output = tmp_path / "out"
    with closing(open_folder(output, False, [])) as slow:
        fill(slow, "slow")
        save(output, "fast")
        assert (slow.staging_dir / FILES[0]).exists()
    with closing(open_folder(output, True, [])) as first:
        fill(first, "first")
        with pytest.raises(LitgenError, match="Another save"):
            save(output, "second")
        first.publish(MANIFEST)
    assert read(output) == "first"


def test_a_file_added_during_the_save_is_kept(tmp_path):
    save(tmp_path, "old")
    with closing(open_folder(tmp_path, True, [])) as destination:
        fill(destination, "new")
        (tmp_path / "additional_chat_templates/mine.jinja").touch()
        with pytest.raises(LitgenError, match=r"would lose additional_chat_templates/mine\.jinja"):
            destination.publish(MANIFEST)
    assert read(tmp_path) == "old"


def test_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    for text in ("first", "second"):
        save(tmp_path, text)
        assert read(tmp_path) == text
        assert len(list(tmp_path.rglob(FILES[0]))) == 1


def test_sigterm_leaves_no_parents_and_no_key(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(Writer, "manifest", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["save", str(checkpoint()), f"--output={tmp_path}/a/b/out", f"--output_key_file={tmp_path}/key"])
    assert tree(tmp_path) == set()
