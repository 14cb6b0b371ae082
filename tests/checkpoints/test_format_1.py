"""What the first release saved must open in every later one."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from litgen.cli.main import main
from tests.support.tiny import assert_close, load

SAVES = Path(__file__).parents[1] / "fixtures" / "format-1-more"
EXPECTED = load_file(SAVES / "expected.safetensors")
IDS = EXPECTED.pop("ids")


@pytest.mark.parametrize("name", sorted(EXPECTED))
@torch.enable_grad()  # as when the release computed the logits, so that no kernel rounds its inputs
def test_it_opens_and_can_be_saved_again(name, tmp_path):
    assert_close(load(SAVES / name, precision="32-true")(IDS), EXPECTED[name])
    assert main(["save", str(SAVES / name), "--output", str(tmp_path / "again")]) == 0
    assert_close(load(tmp_path / "again", precision="32-true")(IDS), EXPECTED[name])
