"""Every pair of features, in a seeded covering of few cases, gives the reference answer or is refused up front."""

import copy
import random
import shutil
from dataclasses import replace
from itertools import combinations, product
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from litgen import LLM, LitgenError, SamplingParams
from litgen.cli.main import main
from litgen.engine.proposer import NgramProposer
from tests.support.adapters import write_adapter
from tests.support.dequantised import copy_dequantised_weights
from tests.support.other_architectures import dequantised_copy
from tests.support.tiny import MODELS, assert_close, random_ids, randomise, theirs, write_tokenizer

FEATURES = {  # the first value of each leaves it off
    "family": [name for name in MODELS if "-" not in name],
    "format": ["safetensors", "pickle", "saved", "encrypted"],
    "ranks": [{}, {"processes": 2}, {"tensor_parallel": 2}, {"processes": 2, "tensor_parallel": 2}],
    "quantize": [None, "int8", "int4"],
    "adapter": [None, "chosen", "merged"],
    "split": [False, True],
    "speculate": [False, True],
    "prefix_cache": [False, True],
}
# Quantised matrices are saved for several ranks only if the cuts fall on multiples of 16.
WIDER = {"bloom": {"hidden_size": 96}} | {name: {"moe_intermediate_size": 32} for name in MODELS if "moe" in name}
WIDER["qwen3_5_moe"] |= {"shared_expert_intermediate_size": 32}
SHARED = random_ids(11).tolist() * 4  # longer than a page
PROMPTS = [SHARED, [*SHARED[:37], 5, 6], [7]]
GREEDY = SamplingParams(temperature=0, max_new_tokens=10, ignore_eos=True, logprobs=3)


def covering(draw):
    sizes = [range(len(values)) for values in FEATURES.values()]
    columns = combinations(enumerate(sizes), 2)
    missing = {((i, a), (j, b)) for (i, first), (j, second) in columns for a, b in product(first, second)}
    while missing:
        fixed = dict(min(missing))
        candidates = [[fixed.get(i, draw.choice(size)) for i, size in enumerate(sizes)] for _ in range(50)]
        best = max(candidates, key=lambda case: len(missing.intersection(combinations(enumerate(case), 2))))
        missing.difference_update(combinations(enumerate(best), 2))
        yield {name: values[index] for (name, values), index in zip(FEATURES.items(), best, strict=True)}


def name_of(case):
    words = (name if value is True else "+".join(value) if name == "ranks" else value for name, value in case.items())
    return "-".join(filter(None, words))


def save(checkpoint, output, **options):
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    if main(["save", str(checkpoint), f"--output={output}", *flags]):
        raise LitgenError("The save was refused.")
    return output


def open_llm(case, base, work):
    stages, ranks = case["ranks"].get("processes", 1), case["ranks"].get("tensor_parallel", 1)
    options = {"devices": "cpu", "speculate": case["speculate"], "prefix_cache": case["prefix_cache"], **case["ranks"]}
    if case["split"]:
        options |= {"split": [1, 2] if stages > 1 else [3]} if case["ranks"] else {"devices": 2, "split": [1, 2]}
    if case["adapter"] == "chosen":
        options["adapters"] = {"tuned": work / "adapter"}
    changes = {"quantize": case["quantize"], "merge_adapter": work / "adapter" if case["adapter"] == "merged" else None}
    if case["format"] in ("saved", "encrypted"):
        key = work / "key" if case["format"] == "encrypted" else None
        return LLM(
            save(base, work / "saved", tensor_parallel=ranks, output_key_file=key, **changes), key_file=key, **options
        )
    if case["format"] == "pickle":
        base = shutil.copytree(base, work / "pickled")
        torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    return LLM(base, **options, **changes)


def drafting_from(completion):
    """Propose an earlier answer with its third token changed, since a random model seldom repeats its prompt."""
    guess = completion.prompt_token_ids + completion.token_ids
    guess[len(completion.prompt_token_ids) + 2] ^= 1
    return mock.patch.object(NgramProposer, "propose", lambda _, request, most: guess[request.num_tokens :][:most])


def check(llm, reference, adapter=None, tolerance=1e-4):
    """Compare each position with a model of transformers', and count the tokens that came from the prefix cache."""
    params = replace(GREEDY, adapter=adapter)
    first = llm.generate(PROMPTS[0], replace(params, prompt_logprobs=3))
    with drafting_from(first[0]):
        later = llm.start_all(PROMPTS, params)
        results = [*first, *(generation.result() for generation in later)]
    for result in results:
        ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
        scores = reference(ids, use_cache=False).logits[0].log_softmax(-1)
        logprobs = (result.prompt_logprobs or [None])[1:] + result.logprobs
        for found, expected in zip(logprobs, scores[-len(logprobs) :], strict=True):
            assert_close(torch.tensor(list(found.values())), expected[list(found)], tolerance)
        for token, expected in zip(result.token_ids, scores[-GREEDY.max_new_tokens :], strict=True):
            assert expected[token] >= expected[:259].max() - tolerance
    return sum(generation._request.num_cached_tokens for generation in later)


@pytest.mark.parametrize("case", list(covering(random.Random(0))), ids=name_of)
def test_native_families(checkpoint, ranks_as_threads, tmp_path, case):
    base = checkpoint(case["family"], **WIDER.get(case["family"], {}))
    reference = copy.deepcopy(theirs(str(base)))
    if case["adapter"]:
        layers = (name for name, module in reference.named_modules() if type(module).__name__ in ("Linear", "Conv1D"))
        targets = [name for name in layers if name != "lm_head" and "mlp" not in name.replace("mlp.c_fc", "")]
        reference = write_adapter(tmp_path / "adapter", base, target_modules=targets)
    tolerance = 1e-4
    if case["quantize"]:
        ranks = case["ranks"].get("tensor_parallel")
        rounded = save(base, tmp_path / "rounded", quantize=case["quantize"], tensor_parallel=ranks)
        copy_dequantised_weights(reference, base, rounded)
        tolerance = 1e-3  # the CPU's quantised products round their inputs to 16 bits
    with open_llm(case, base, tmp_path) as llm:
        num_cached_tokens = check(llm, reference, "tuned" if case["adapter"] == "chosen" else None, tolerance)
        assert (num_cached_tokens > 0) == case["prefix_cache"]
        stats = llm.stats()
    if case["speculate"]:
        assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    else:
        assert stats.num_draft_tokens == 0


@pytest.fixture(scope="module")
def general(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo2")
    shape = dict(vocab_size=272, hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=2)
    randomise(transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**shape, eos_token_id=258))).save_pretrained(
        folder
    )
    write_tokenizer(folder)
    return folder


@pytest.mark.parametrize(
    ("feature", "value"),
    [(name, value) for name, values in FEATURES.items() if name != "family" for value in values[1:]],
)
def test_the_general_path(general, ranks_as_threads, tmp_path, capsys, feature, value):
    case = {name: values[0] for name, values in FEATURES.items()} | {feature: value}
    write_adapter(tmp_path / "adapter", general)
    if feature == "split" or value == "pickle":
        with open_llm(case, general, tmp_path) as llm:
            check(llm, theirs(str(general)))
    elif feature == "quantize":
        with open_llm(case, general, tmp_path) as llm:
            check(llm, dequantised_copy(llm.model), tolerance=1e-3)
    else:
        with pytest.raises(LitgenError) as refusal:
            open_llm(case, general, tmp_path)
        assert "general path" in str(refusal.value) + capsys.readouterr().err
