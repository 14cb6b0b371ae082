"""Run the manual's examples and its notebook, and follow its links."""

import re
import shlex
import socket
from contextlib import ExitStack
from pathlib import Path

import nbclient
import nbformat
import pytest

from litgen.cli.main import main
from tests.support.adapters import write_adapter
from tests.support.gguf_files import path_of
from tests.support.serving import serving
from tests.support.tiny import SMALL

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("tutorials/*.md"))]
NOT_RUN = ("pip ", "make ", "torchrun ")  # CI itself runs the first two, and a test of two hosts the third


def examples(page):
    return re.findall(r"```(bash|python|json)\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config_hub").symlink_to(ROOT / "config_hub")
    Path("prompts.jsonl").write_text("".join(code for language, code in examples(page) if language == "json"))
    if "adapters/sql" in page.read_text():
        write_adapter("adapters/sql", SMALL, size=0.001)
        Path("adapters/poems").symlink_to("sql")
    Path("SmolLM2-135M-Instruct-Q4_K_M.gguf").symlink_to(path_of("qwen2"))  # a tiny one stands in
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with ExitStack() as servers:
        names = {}
        for language, code in examples(page):
            code = code.replace("8000", port)
            if language == "python":
                exec(code, names)
            for line in code.splitlines() if language == "bash" else ():
                if not line.startswith(NOT_RUN):
                    program, command, *arguments = shlex.split(line, comments=True)
                    assert program == "litgen"
                    assert (
                        servers.enter_context(serving(*arguments))
                        if command == "serve"
                        else not main([command, *arguments])
                    )


def test_the_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "tutorials" / "split-a-model.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path))
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "transformer.h.29" in printed and "Paris" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
