"""Folders that LitGPT wrote, against the logits that it computed."""

import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml

from litgen import GPT, LLM, Config, LitgenError, SamplingParams
from tests.support.tiny import assert_close, load, random_ids, randomise, write_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures" / "litgpt"


def check(folder):
    expected = torch.load(folder / "expected.pt")
    assert_close(load(folder, 2)(expected["ids"])[..., :32], expected["logits"])


@pytest.fixture
def pythia(tmp_path):
    return shutil.copytree(FIXTURES / "pythia", tmp_path / "pythia")


@pytest.mark.parametrize("name", ["pythia", "llama", "phi", "gemma", "qwen-moe"])
def test_logits(name):
    check(FIXTURES / name)


def test_its_files_win_over_hugging_face_ones(folder):
    check(shutil.copytree(FIXTURES / "pythia", folder, dirs_exist_ok=True))


def test_the_older_interleaved_attention(pythia):
    state = torch.load(pythia / "lit_model.pth")
    for name in [name for name in state if ".qkv." in name]:
        by_head = state.pop(name).unflatten(0, (3, 4, 4)).transpose(0, 1)
        state[name.replace(".qkv.", ".attn.")] = by_head.flatten(0, 2)
    torch.save(state, pythia / "lit_model.pth")
    check(pythia)


def edit_config(folder, **changes):
    path = folder / "model_config.yaml"
    path.write_text(yaml.dump(yaml.safe_load(path.read_text()) | changes))


def test_bookkeeping_keys_load_with_a_notice(pythia):
    edit_config(pythia, run_id="a1", max_grad_norm=1.0, attention_chunk_size=None, sliding_window_layer_placing=None)
    with pytest.warns(UserWarning, match="attention_chunk_size, max_grad_norm, run_id"):
        check(pythia)


def test_the_earlier_names_of_fields_are_followed(tmp_path):
    folder = shutil.copytree(FIXTURES / "llama", tmp_path / "llama")
    path = folder / "model_config.yaml"
    path.write_text(path.read_text().replace("mlp_class_name", "_mlp_class").replace("norm_class_name", "_norm_class"))
    check(folder)


@pytest.mark.parametrize("change", [{"attention_chunk_size": True}, {"sliding_window_layer_placing": "interleaved"}])
def test_an_unknown_key_about_the_architecture_is_refused(pythia, change):
    edit_config(pythia, **change)
    with pytest.raises(LitgenError, match=next(iter(change))):
        Config.from_checkpoint(pythia)


def test_an_unmerged_lora_is_refused(pythia):
    (pythia / "lit_model.pth").rename(pythia / "lit_model.pth.lora")
    with pytest.raises(LitgenError, match="litgpt merge_lora"):
        load(pythia)


@pytest.mark.parametrize("preset", ["pythia-14m", "gpt2", "Llama-3.2-1B"])
def test_a_folder_dumped_from_our_own_model(tmp_path, preset):
    config = Config.from_name(preset, n_layer=2, n_embd=32, n_head=4, n_query_groups=4, vocab_size=259, block_size=64)
    model, ids = randomise(GPT(config)), random_ids(1, 5)
    (tmp_path / "model_config.yaml").write_text(yaml.dump(asdict(config)))
    torch.save(model.state_dict(), tmp_path / "lit_model.pth")
    write_tokenizer(tmp_path)
    with LLM(tmp_path) as llm:
        assert torch.equal(llm.model(ids), model(ids))
        assert len(llm.generate("Hi", SamplingParams(max_new_tokens=3, ignore_eos=True))[0].token_ids) == 3
