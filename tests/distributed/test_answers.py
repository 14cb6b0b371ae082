"""Processes and tensor parallelism, on gloo, against one process and against transformers and PEFT."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from litgen import LLM, LitgenError, SamplingParams
from litgen.cli.main import main
from litgen.model.tensor_parallel import TPGroup
from litgen.ops import cpu
from tests.support.adapters import assert_follows, write_adapter
from tests.support.tiny import MODELS, SMALL, assert_close, random_ids, theirs, write_tokenizer

GREEDY = SamplingParams(temperature=0, max_new_tokens=8, ignore_eos=True, logprobs=5)
PROMPTS = [random_ids(length, seed=length).tolist() for length in (300, 1, 33)]
QUANTISED = Path(__file__).parents[1] / "fixtures" / "quantised"


@pytest.mark.parametrize(("processes", "name"), [(2, "llama-tied"), (3, "qwen3_5_moe")])
def test_processes_give_the_bits_of_one(checkpoint, processes, name):
    params = [GREEDY, replace(GREEDY, temperature=1, seed=1), replace(GREEDY, prompt_logprobs=1, max_new_tokens=40)]
    threads = torch.get_num_threads()
    with LLM(checkpoint(name), devices="cpu") as one, LLM(checkpoint(name), devices="cpu", processes=processes) as many:
        expected = one.generate(PROMPTS, params)
        assert many.generate(PROMPTS, params) == expected
        with ThreadPoolExecutor(3) as pool:
            assert [results[0] for results in pool.map(many.generate, PROMPTS, params)] == expected
        assert many.model.transformer.h[2].norm_1.weight.is_meta
        with pytest.raises(LitgenError, match="other processes"):
            many.model(torch.tensor([[1]]))
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_tensor_parallelism_in_every_family(checkpoint, ranks_as_threads, name, processes):
    with LLM(checkpoint(name), devices="cpu", processes=processes, tensor_parallel=2) as llm:
        for result in llm.generate(PROMPTS[1:], GREEDY):
            assert_follows(result, theirs(str(checkpoint(name))), 1e-4)


def test_heads_that_do_not_divide_in_real_processes():
    with LLM(SMALL, devices="cpu", tensor_parallel=2, max_seq_length=64, precision="32-true") as llm:
        assert llm.model.transformer.h[0].attn.qkv.weight.shape == ((6 + 2 * 2) * 64, 576)
        (result,) = llm.generate("The history of the llama", GREEDY)
    scores = theirs.__wrapped__(SMALL)(torch.tensor([result.prompt_token_ids + result.token_ids])).logits.log_softmax(
        -1
    )
    for found, expected in zip(result.logprobs, scores[0, -9:-1], strict=True):
        assert_close(torch.tensor(list(found.values())), expected[list(found)])


@pytest.mark.parametrize(("queries", "keys"), [(9, 3), (8, 1), (12, 12), (28, 4)])
def test_every_query_head_has_one_rank_which_has_its_keys(queries, keys):
    for ranks in range(1, queries + 1):
        shares = [TPGroup(rank, ranks).heads(queries, keys) for rank in range(ranks)]
        assert [head for own, _ in shares for head in own] == list(range(queries))
        assert all({head * keys // queries for head in own} == set(own_keys) != set() for own, own_keys in shares)


def test_adapters(checkpoint, ranks_as_threads, tmp_path):
    base = checkpoint("llama-biased")
    first = write_adapter(tmp_path / "a", base, target_modules="all-linear")
    second = write_adapter(tmp_path / "b", base, target_modules=["lm_head"], modules_to_save=["k_proj", "down_proj"])
    ranks = dict(devices="cpu", processes=2, tensor_parallel=3)
    with LLM(base, adapters={"a": tmp_path / "a"}, **ranks) as llm:
        assert_follows(llm.generate(PROMPTS[2], replace(GREEDY, adapter="a"))[0], first)
        llm.add_adapter("b", tmp_path / "b")
        llm.remove_adapter("a")
        assert_follows(llm.generate(PROMPTS[2], replace(GREEDY, adapter="b"))[0], second)
    for name, expected in (("a", first), ("b", second)):
        with LLM(base, merge_adapter=tmp_path / name, **ranks) as llm:
            assert_follows(llm.generate(PROMPTS[2], GREEDY)[0], expected)


def scores_of(folder, ids, **options):
    with LLM(folder, devices="cpu", **options) as llm:
        (result,) = llm.generate(ids, SamplingParams(max_new_tokens=0, prompt_logprobs=0))
    return torch.tensor([score for entry in result.prompt_logprobs[1:] for score in entry.values()])


@pytest.mark.parametrize("folder", sorted(QUANTISED.iterdir()), ids=lambda path: path.name)
def test_published_quantisations_are_cut_exactly(ranks_as_threads, tmp_path, folder):
    write_tokenizer(tmp_path)
    expected = load_file(folder / "expected.safetensors")
    ids, scores = expected["ids"][0], expected["logits"][0].log_softmax(-1)
    if "reordered" in folder.name:
        with pytest.raises(LitgenError, match="desc_act"):
            scores_of(folder, ids, tokenizer=tmp_path, tensor_parallel=2)
    else:
        found = scores_of(folder, ids, tokenizer=tmp_path, tensor_parallel=2, precision="32-true")
        assert_close(found, scores[range(11), ids[1:]], 1e-3)


def test_quantising_while_loading(checkpoint, ranks_as_threads):
    folder, ids = checkpoint("qwen3_moe"), PROMPTS[2]
    assert torch.equal(scores_of(folder, ids, quantize="int4", processes=2), scores_of(folder, ids, quantize="int4"))
    assert (
        0 < (scores_of(folder, ids, quantize="int8", tensor_parallel=2) - scores_of(folder, ids)).abs().median() < 0.03
    )


@pytest.fixture
def float_products(monkeypatch):
    """Use the reference backend. The CPU's packed product rounds its inputs to 16 bits, which alone costs over 1e-4."""
    monkeypatch.setattr(cpu, "supports", lambda activations, weights: False)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", ["llama-biased", "gpt2", "gpt_neox", "gemma3", "qwen3_moe", "qwen3_5"])
def test_two_ranks_keep_the_codes_of_the_whole_matrix(checkpoint, ranks_as_threads, float_products, name, quantize):
    expected = scores_of(checkpoint(name), PROMPTS[2], quantize=quantize)
    found = scores_of(checkpoint(name), PROMPTS[2], quantize=quantize, tensor_parallel=2)
    assert (found - expected).abs().max() < 1e-4


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_cpus_packed_product_on_two_ranks(checkpoint, ranks_as_threads, quantize):
    expected = scores_of(checkpoint(), PROMPTS[2], quantize=quantize)
    found = scores_of(checkpoint(), PROMPTS[2], quantize=quantize, tensor_parallel=2)
    assert (found - expected).abs().max() < 1e-3


def save_for_two_ranks(folder, output, quantize):
    return main(["save", str(folder), f"--output={output}", f"--quantize={quantize}", "--tensor_parallel=2"])


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", ["llama-biased", "mixtral"])
def test_a_save_for_two_ranks_loads_on_any_number(
    checkpoint, ranks_as_threads, float_products, tmp_path, name, quantize
):
    assert save_for_two_ranks(checkpoint(name), tmp_path / "saved", quantize) == 0
    expected = scores_of(checkpoint(name), PROMPTS[2], quantize=quantize)
    for tp_size in (1, 2):
        found = scores_of(tmp_path / "saved", PROMPTS[2], tensor_parallel=tp_size)
        assert (found - expected).abs().max() < 1e-4


def test_a_cut_that_breaks_a_group_is_quantised_on_its_own(checkpoint, ranks_as_threads, tmp_path, capsys):
    folder = checkpoint(intermediate_size=100)  # cut at 50
    exact = scores_of(folder, PROMPTS[2])
    found = scores_of(folder, PROMPTS[2], quantize="int8", tensor_parallel=2)
    assert 0 < (found - exact).abs().median() < 0.03
    assert save_for_two_ranks(folder, tmp_path / "saved", "int8") == 1
    assert "a cut is not at a multiple of 16" in capsys.readouterr().err


def test_the_plan_shows_both(checkpoint, capsys):
    flags = ["--processes=2", "--tensor_parallel=2", "--devices=0,1,2,3", "--max_memory=1GiB", "--json"]
    assert main(["plan", str(checkpoint()), *flags]) == 0
    first, second = json.loads(capsys.readouterr().out)["stages"]
    assert second["ranks"] == [{"rank": 2, "device": "cuda:2"}, {"rank": 3, "device": "cuda:3"}]
    block = 4 * 64 * ((2 + 1 + 1) * 16 + 2 * 16 + 3 * 64 + 2)  # half the heads, 64 of the 96 features, and the norms
    assert (first["blocks"], second["weight_bytes"]) == (1, 2 * block)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(processes=4), "3 blocks cannot be split"),
        (dict(tensor_parallel=5), "only 4 heads"),
        (dict(processes=2, devices="cpu,cpu,cpu"), "one for each"),
        (dict(processes=2, split=[3]), "an entry for each"),
    ],
)
def test_refusals(checkpoint, ranks_as_threads, options, message):
    with pytest.raises(LitgenError, match=message):
        LLM(checkpoint(), **options)
