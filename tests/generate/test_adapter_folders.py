"""Adapters as fine-tuning leaves them: with new tokens, saved embeddings and a tokenizer of their own."""

import copy
import json
import shutil
import warnings

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from litgen import LLM, LitgenError, SamplingParams, Tokenizer
from litgen.cli.main import main
from tests.support.adapters import write_adapter
from tests.support.tiny import assert_close, edit_json, load, random_ids, their_logits, write_tokenizer

IDS = torch.tensor([[*random_ids(12).tolist(), 257, 3, 258, 259]])
HI = [{"role": "user", "content": "hi"}]
ENDS = ["embed_tokens", "lm_head"]


def fine_tune(folder, base, rows=None, saving=None, **settings):
    """Returns the model as it was trained."""
    with warnings.catch_warnings(action="ignore"):
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(rows, mean_resizing=False)
        config = peft.LoraConfig(task_type="CAUSAL_LM", **{"target_modules": ["q_proj"], **copy.deepcopy(settings)})
        tuned = peft.get_peft_model(model, config).eval()
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) * 0.05
        tuned.save_pretrained(folder, **saving or {})
    return tuned


def assert_scores_like(llm, tuned, ids=IDS, **params):
    (result,) = llm.generate(ids[0], SamplingParams(max_new_tokens=0, prompt_logprobs=3, **params))
    for found, expected in zip(result.prompt_logprobs[1:], tuned(ids).logits[0].log_softmax(-1), strict=False):
        assert list(found)[:3] == expected.topk(3).indices.tolist()
        assert_close(torch.tensor(list(found.values())), expected[list(found)])


SAVED_FORMS = {
    "copies and embeddings": dict(modules_to_save=ENDS, saving=dict(save_embedding_layers=True)),
    "one copy and embeddings": dict(modules_to_save=ENDS[:1], saving=dict(save_embedding_layers=True)),
    "tied copies": dict(modules_to_save=ENDS, ensure_weight_tying=True),
    "tied by the head": dict(modules_to_save=ENDS[1:], ensure_weight_tying=True),
    "tied lora": dict(target_modules=ENDS[:1], ensure_weight_tying=True),
    "tokens": dict(trainable_token_indices=[258, 257]),
    "tokens of each end": dict(trainable_token_indices={"embed_tokens": [257], "lm_head": [3, 4]}),
    "tokens of the head": dict(trainable_token_indices={"lm_head": [3, 4]}),
    "shrunk": dict(rows=260),
    "shrunk, with lora on the ends": dict(rows=260, target_modules=ENDS),
}
GROWN = {
    "plain": {},
    "copies": dict(modules_to_save=ENDS),
    "one copy": dict(modules_to_save=ENDS[:1]),
    "lora on the ends": dict(target_modules=ENDS),
    "tokens": dict(trainable_token_indices=[257, 278]),
}


@pytest.mark.parametrize("base", ["llama", "llama-tied"])
@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_pefts_answer(checkpoint, tmp_path, base, form):
    tuned = fine_tune(tmp_path, checkpoint(base), **SAVED_FORMS[form])
    with LLM(tmp_path) as llm:
        assert_scores_like(llm, tuned)
    with LLM(checkpoint(base), adapters={"a": tmp_path}) as llm:
        assert_scores_like(llm, tuned, adapter="a")


@pytest.mark.parametrize("base", ["llama", "llama-tied"])
@pytest.mark.parametrize("form", GROWN)
def test_a_grown_vocabulary(checkpoint, tmp_path, base, form):
    tuned = fine_tune(tmp_path, checkpoint(base), 280, **GROWN[form])
    ids = torch.tensor([[5, 278, 257, 279, 6]])
    assert_close(load(checkpoint(base), merge_adapter=tmp_path)(ids), tuned(ids).logits)
    assert_close(load(tmp_path)(ids), tuned(ids).logits)


def test_a_grown_vocabulary_over_ranks_saved_and_unmerged(checkpoint, tmp_path, ranks_as_threads):
    adapter, ids = tmp_path / "adapter", torch.tensor([[5, 278, 257, 279, 6]])
    tuned = fine_tune(adapter, checkpoint("llama-tied"), 280, trainable_token_indices=[278])
    with LLM(adapter, tensor_parallel=2) as llm:
        assert_scores_like(llm, tuned, ids)
    assert main(["save", str(adapter), "--output", str(tmp_path / "saved")]) == 0
    with LLM(tmp_path / "saved") as llm:
        assert_scores_like(llm, tuned, ids)
        assert llm.model.is_tied
    with pytest.raises(LitgenError, match=r"grew the vocabulary from 272 to 280.*merge_adapter"):
        LLM(checkpoint("llama-tied"), adapters={"a": adapter})


def test_new_rows_that_were_not_saved(checkpoint, tmp_path):
    fine_tune(tmp_path / "a", checkpoint(), 280, target_modules=["embed_tokens"])
    with pytest.raises(LitgenError, match="did not save the head"):
        LLM(tmp_path / "a")
    tuned = fine_tune(tmp_path / "b", checkpoint(), 280, target_modules=["lm_head"])
    with pytest.warns(UserWarning, match="did not save the embedding"):
        assert_close(load(tmp_path / "b")(IDS), tuned(IDS).logits)


@pytest.fixture
def with_own_text(checkpoint, tmp_path):
    fine_tune(tmp_path, checkpoint())
    write_tokenizer(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|done|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|done|>", chat_template="Q: {{ messages[0].content }}")
    return tmp_path


def test_a_merged_adapters_text_wins(checkpoint, with_own_text, tmp_path_factory):
    base = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("base") / "model")
    (base / "chat_template.jinja").write_text("The base's.")
    (with_own_text / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    for arguments, options in (([with_own_text], {}), ([base], {"merge_adapter": with_own_text})):
        with LLM(*arguments, **options) as llm:
            (result,) = llm.chat(HI, SamplingParams(ignore_eos=True))
            assert llm.tokenizer.decode(result.prompt_token_ids) == "Q: hi"
            assert (llm.tokenizer.eos_id, len(result.token_ids)) == (259, 3)


def test_an_unmerged_adapter_says_when_its_text_differs(checkpoint, with_own_text):
    with pytest.warns(UserWarning, match="its own tokenizer and chat template and end tokens"):
        LLM(checkpoint(), adapters={"a": with_own_text}).close()
    write_tokenizer(with_own_text)
    with warnings.catch_warnings(action="error", category=UserWarning):
        LLM(checkpoint(), adapters={"a": with_own_text}).close()


def test_an_adapter_whose_base_is_gone(with_own_text):
    edit_json(with_own_text / "adapter_config.json", base_model_name_or_path=str(with_own_text / "gone"))
    with pytest.raises(LitgenError, match=r"base model cannot be opened.*merge_adapter"):
        LLM(with_own_text)
    assert Tokenizer(with_own_text).eos_id == 259


def test_an_adapter_with_a_copy_of_the_config(checkpoint, tmp_path):
    tuned = fine_tune(tmp_path, checkpoint())
    shutil.copy(checkpoint() / "config.json", tmp_path)
    assert_close(load(tmp_path)(IDS), tuned(IDS).logits)


def test_an_adapter_beside_full_weights_is_refused_and_both_cures_work(checkpoint, folder):
    tuned = write_adapter(folder, checkpoint())
    with pytest.raises(LitgenError, match=rf"give {folder}/model.safetensors as the checkpoint.*merge_adapter"):
        LLM(folder)
    assert_close(load(folder / "model.safetensors")(IDS), their_logits(checkpoint(), IDS))
    assert_close(load(folder, merge_adapter=folder)(IDS), tuned(IDS).logits)


def test_what_training_tools_add_is_passed_over(checkpoint, tmp_path):
    tuned = fine_tune(tmp_path, checkpoint())
    file = tmp_path / "adapter_model.safetensors"
    tensors = {
        "_orig_mod." + name.replace(".weight", ".default.weight"): tensor for name, tensor in load_file(file).items()
    }
    tensors["base_model.model.model.vision_tower.layers.0.q_proj.lora_A.weight"] = torch.ones(8, 4)
    tensors["v_head.summary.weight"] = torch.ones(1, 64)
    save_file(tensors, file)
    edit_json(tmp_path / "adapter_config.json", trained_by="a tool", lorap_lr_ratio=16)
    with pytest.warns(UserWarning, match="trained_by"), pytest.warns(UserWarning, match="v_head"):
        assert_close(load(tmp_path)(IDS), tuned(IDS).logits)
