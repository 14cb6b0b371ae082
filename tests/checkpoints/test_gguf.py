"""GGUF files that llama.cpp's converter and quantiser wrote, against llama.cpp, `gguf` and transformers."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers

from litgen import LLM, Config, LitgenError, SamplingParams, Tokenizer, sequential
from litgen.checkpoints.ggml_types import GGML_TYPES
from litgen.checkpoints.peft import PeftAdapter
from litgen.cli.main import main
from litgen.model.weights import base_weights
from litgen.ops.packed import Packed
from litgen.source import Source
from litgen.source.gguf.config import ARCHITECTURES
from tests.support.adapters import write_adapter
from tests.support.gguf_files import FOLDER, IDS, NUM_LOGITS, dequantised, path_of, rewrite
from tests.support.tiny import assert_close, edit_json, load

NAMES = sorted(path.stem for path in FOLDER.glob("*.npy"))
GREEDY = SamplingParams(temperature=0, max_new_tokens=4, ignore_eos=True, logprobs=5)
PROMPT = [IDS[:20]]


def logits(checkpoint, **options):
    with torch.enable_grad():  # so that PyTorch does the maths, and no kernel is compiled for each layout
        return load(checkpoint, **{"precision": "32-true"} | options)(torch.tensor([IDS]))[0].detach()


def test_the_files_cover_every_type_and_every_way_of_reading_an_architecture():
    readers = [gguf.GGUFReader(path_of(name)) for name in NAMES]
    types = {tensor.tensor_type.name for reader in readers for tensor in reader.tensors}
    assert types >= {*GGML_TYPES, "F16", "F32"}
    architectures = {reader.fields["general.architecture"].contents() for reader in readers}
    assert {ARCHITECTURES[name] for name in architectures} == set(ARCHITECTURES.values())


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_llama_cpps(name, tmp_path):
    path = path_of(name)
    if name == "gpt_oss":  # this build of llama.cpp rounds the ends of YaRN's ramp, which the model does not
        assert Config.from_checkpoint(path).rope_scaling["truncate"] is False
        path = rewrite(name, tmp_path / "truncated.gguf", {"gpt-oss.rope.scaling.yarn_truncate": True})
    # llama.cpp looks GELU up in a table of float16, in a form that is only close to GPT-NeoX's.
    tolerance = 5e-3 if name in ("bloom", "gemma3", "gemma4", "gemma4_moe", "gpt2", "gpt_neox") else 1e-4
    assert_close(logits(path)[:, :NUM_LOGITS], torch.from_numpy(np.load(FOLDER / f"{name}.npy")), tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_matrices_stay_packed_and_hold_exactly_the_files_values(name):
    """The logits show that each value is in its place."""
    loaded = base_weights(load(path_of(name), precision="32-true"))
    weights = [weight for weight in loaded.values() if isinstance(weight, Packed)]
    unpacked = [weight for key, weight in loaded.items() if "kv_up" in key]  # as latent attention needs it
    stored = [tensor for tensor in gguf.GGUFReader(path_of(name)).tensors if tensor.tensor_type.name in GGML_TYPES]
    if name == "gemma4_moe":  # its last block's keys are its values too
        stored += [tensor for tensor in stored if tensor.name == "blk.1.attn_k.weight"]
    values = dequantised(path_of(name))
    ours = torch.cat([weight.flatten() for weight in [*map(Packed.dequantise, weights), *unpacked]]).numpy()
    theirs = np.concatenate([values[tensor.name].ravel() for tensor in stored])
    assert np.array_equal(np.sort(ours), np.sort(theirs))
    assert sum(weight.nbytes for weight in weights) <= 1.15 * sum(tensor.n_bytes for tensor in stored)


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_a_file_of_floats_loads_and_can_be_quantised(tmp_path, kind):
    kind = gguf.GGMLQuantizationType[kind]
    matrices = {name: values for name, values in dequantised(path_of("qwen2")).items() if values.ndim == 2}
    rounded = {name: (gguf.quantize(values, kind), kind) for name, values in matrices.items()}
    path = rewrite("qwen2", tmp_path / "floats.gguf", tensors=rounded)
    model = load(path)
    assert model.lm_head.weight.dtype.itemsize == 2
    assert np.array_equal(model.lm_head.weight.float().numpy(), dequantised(path)["output.weight"])
    assert isinstance(load(path, quantize="int4").transformer.h[0].attn.qkv.weight, Packed)


@pytest.mark.parametrize(
    ("name", "architecture"), [("qwen2", "qwen2vl"), ("qwen3", "qwen3vl"), ("mistral", "mistral3")]
)
def test_the_text_decoder_of_a_multimodal_model(tmp_path, name, architecture):
    fields = gguf.GGUFReader(path_of(name)).fields
    old = fields["general.architecture"].contents() + "."
    keys = {"general.architecture": architecture, f"{architecture}.vision.block_count": 3}
    for key in [key for key in fields if key.startswith(old)]:
        keys |= {key: None, key.replace(old, f"{architecture}.", 1): fields[key].contents()}
    path = rewrite(name, tmp_path / "wrapped.gguf", keys, {"v.patch_embd.weight": np.ones((2, 2), np.int8)})
    assert torch.equal(logits(path), logits(path_of(name)))


def test_a_draft_head_is_passed_over(tmp_path):
    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    path = rewrite("qwen3_5", tmp_path / "mtp.gguf", keys, {"blk.4.nextn.enorm.weight": np.ones(64, np.float32)})
    assert torch.equal(logits(path), logits(path_of("qwen3_5")))


def test_qwen3_5_as_earlier_converters_wrote_it(tmp_path):
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path_of("qwen3_5")).tensors}
    tensors = {}
    for block in range(3):
        for fused, first, second, size in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate", 768),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 8),
        ):
            whole = stored[f"blk.{block}.{fused}.weight"]
            tensors[whole.name] = None
            tensors[f"blk.{block}.{first}.weight"] = whole.data[:size], whole.tensor_type
            tensors[f"blk.{block}.{second}.weight"] = whole.data[size:], whole.tensor_type
    path = rewrite("qwen3_5", tmp_path / "old.gguf", {"qwen35.attention.recurrent_layers": None}, tensors)
    assert torch.equal(logits(path), logits(path_of("qwen3_5")))


def test_the_largest_gemma_3_scales_its_scores_by_the_width_of_the_model(tmp_path):
    keys = {"gemma3.block_count": 62, "gemma3.embedding_length": 5376, "gemma3.attention.head_count": 32}
    tensors = {f"blk.{index}.ffn_norm.weight": np.ones(1, np.float32) for index in range(62)}
    assert (
        Config.from_checkpoint(rewrite("gemma3", tmp_path / "27b.gguf", keys, tensors)).attention_scores_scalar == 168
    )


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The Mistral as a Hugging Face folder, as transformers reads it from the file. That goes by the model's name."""
    folder = tmp_path_factory.mktemp("unpacked")
    path = rewrite("mistral", tmp_path_factory.mktemp("renamed") / "model.gguf", {"general.name": "llama"})
    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype="float32")
    settings = {name: value for name, value in model.config.to_dict().items() if name != "quantization_config"}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    plain.load_state_dict(model.state_dict())
    plain.save_pretrained(folder)
    return folder


def test_adapters_apply_in_transformers_layout(unpacked, tmp_path):
    expected = write_adapter(tmp_path / "lora", unpacked)
    ids = torch.tensor([IDS])
    assert_close(logits(path_of("mistral"), merge_adapter=tmp_path / "lora"), expected(ids).logits[0])
    edit_json(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path=str(path_of("mistral")))
    assert_close(logits(tmp_path / "lora"), expected(ids).logits[0])


def test_model_config_replaces_the_files_own(unpacked, tmp_path):
    shutil.copy(unpacked / "config.json", tmp_path)
    shutil.copy(path_of("mistral"), tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=99, rms_norm_eps=0.1)
    with LLM(path_of("mistral"), model_config=tmp_path, tokenizer=path_of("mistral"), precision="32-true") as llm:
        assert llm.max_seq_length == 99
        with torch.enable_grad():
            found = llm.model(torch.tensor([IDS]))[0].detach()
    edited = rewrite("mistral", tmp_path / "edited.gguf", {"llama.attention.layer_norm_rms_epsilon": 0.1})
    assert_close(found, logits(edited))


@pytest.mark.parametrize("repo", ["unsloth/Llama-1B-GGUF", "bartowski/meta-llama_Llama-1B-GGUF", "org/Llama-3B-GGUF"])
def test_an_adapter_knows_its_base_in_a_gguf_repository(unpacked, tmp_path, repo):
    write_adapter(tmp_path, unpacked)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="meta-llama/Llama-1B")
    with pytest.raises(LitgenError, match="was trained on") if "3B" in repo else nullcontext():
        PeftAdapter(Source(tmp_path)).check_base(SimpleNamespace(name=repo, repo_name=repo, on_hub=True))


def test_it_takes_no_key(tmp_path):
    (tmp_path / "key").write_bytes(bytes(32))
    with pytest.raises(LitgenError, match="not encrypted"):
        load(path_of("llama"), key_file=tmp_path / "key")


def test_a_model_of_transformers_does_not_take_it(unpacked):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(unpacked))
    with pytest.raises(LitgenError, match=r"only into litgen\.GPT"):
        sequential(model, "cpu", 32, 1, checkpoint=path_of("mistral"))


def test_processes_give_the_bits_of_one(ranks_as_threads):
    with LLM(path_of("llama"), devices="cpu") as one, LLM(path_of("llama"), devices="cpu", processes=2) as many:
        assert many.generate(PROMPT, GREEDY) == one.generate(PROMPT, GREEDY)


def test_reordered_heads_can_be_cut_for_tensor_parallelism(tmp_path):
    assert not main(["save", str(path_of("qwen3_5")), "--output", str(tmp_path / "saved"), "--tensor_parallel=2"])
    assert torch.equal(logits(tmp_path / "saved"), logits(path_of("qwen3_5")))


@pytest.mark.parametrize("name", ["llama-every-type", "phi3"])
def test_saving_keeps_the_model_and_its_text(tmp_path, name):
    assert not main(["save", str(path_of(name)), "--output", str(tmp_path / "saved")])
    assert torch.equal(logits(tmp_path / "saved"), logits(path_of(name)))
    assert load(tmp_path / "saved").lm_head.weight.dtype == load(path_of(name)).lm_head.weight.dtype
    messages = [{"role": "user", "content": " a  b"}]
    assert Tokenizer(tmp_path / "saved").encode_chat(messages) == Tokenizer(path_of(name)).encode_chat(messages)
    assert json.loads((tmp_path / "saved" / "generation_config.json").read_text())["temperature"] == 0.6


def test_a_batch_job_notices_another_file(tmp_path, capsys):
    path = shutil.copy(path_of("qwen2"), tmp_path / "model.gguf")
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    command = ["batch", str(path), f"--input={tmp_path}/in.txt", f"--output={tmp_path}/out.jsonl", "--max_new_tokens=2"]
    assert not main(command)
    first, _ = lines = (tmp_path / "out.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_text(first)
    assert not main(command)
    assert (tmp_path / "out.jsonl").read_text() == "".join(lines)
    rewrite("qwen2", path, {"general.name": "another"})
    assert main(command) == 1
    assert "checkpoint" in capsys.readouterr().err


def refused(tmp_path, name, keys=(), tensors=()):
    with pytest.raises(LitgenError) as error:
        load(rewrite(name, tmp_path / "changed.gguf", keys, tensors))
    return str(error.value)


def test_an_unsupported_type_is_named(tmp_path):
    blocks = np.zeros((32, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS
    assert "IQ2_XXS (blk.1.ffn_up.weight)" in refused(tmp_path, "llama", tensors={"blk.1.ffn_up.weight": blocks})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba', which is not supported"),
        ({"general.type": "adapter"}, "of type 'adapter', not a model"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"llama.attention.causal": False}, "llama.attention.causal to False"),
        ({"llama.final_logit_softcapping": 30.0}, "final_logit_softcapping to 30.0"),
        ({"llama.attention.value_length": 8}, "value_length to 8"),
        ({"llama.attention.head_count_kv": [1, 2]}, "head_count_kv in .* is a list"),
        ({"llama.rope.scaling.type": "ntk"}, "rope.scaling.type to 'ntk'"),
        ({"llama.rope.scaling.factor": 2.0}, "beside a factor for each frequency"),
        ({"llama.block_count": None}, "has no llama.block_count"),
        ({"llama.block_count": "2"}, "needs a whole number"),
        ({"llama.block_count": 4_000_000_000}, "more than the limit"),
        ({"llama.attention.head_count": 0}, "head_count to 0"),
        ({"llama.attention.head_count": 4}, "attn_q.weight in .* the config needs 64 rows"),
        ({"llama.block_count": 1}, "no place for: blk.1"),
        ({"llama.block_count": 3}, "lacks blk.2"),
    ],
)
def test_settings_that_are_not_followed_are_refused(tmp_path, keys, message):
    with pytest.raises(LitgenError, match=message):
        load(rewrite("llama", tmp_path / "changed.gguf", keys))


def test_an_unknown_setting_gets_a_notice(tmp_path):
    with pytest.warns(UserWarning, match=r"does not use: llama\.novelty"):
        Config.from_checkpoint(rewrite("llama", tmp_path / "changed.gguf", {"llama.novelty": 3}))
