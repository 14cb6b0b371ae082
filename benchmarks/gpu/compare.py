"""Compare what the engine generates with the reference backend's float32 scores of the same tokens.

16-bit rounding changes which token wins, so tokens are not compared. The log-probabilities may be off by a few times
what the reference itself is off by in the engine's precision.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.gpu.models import Shape, write_adapter, write_checkpoint
from litgen import LLM, SamplingParams
from litgen.generate.bench import random_prompts
from litgen.generate.completion import Completion

GREEDY = SamplingParams(temperature=0, max_new_tokens=24, logprobs=5, ignore_eos=True)
DEFAULT_SAMPLING = {"temperature": 0.6, "top_p": 0.9}  # Llama 3's generation config
SAMPLED = replace(GREEDY, max_new_tokens=64, **DEFAULT_SAMPLING)
PROMPT_LENGTHS = (300, 37, 1)  # FlashAttention takes the first, and our kernel the others

_ROUNDING_MULTIPLE = 4
_FLOAT32_ERROR = 1e-3
_MAX_ROUNDING = 0.2  # of the mean error; a model that is simply wrong is off by 1 or more


def reference_logprobs(llm: LLM, completions: Sequence[Completion]) -> Tensor:
    """Score every generated position without a cache. Returns `(new tokens of all completions, vocabulary)`."""
    model = llm.model.requires_grad_(False)
    scores = []
    for completion in completions:
        tokens = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]], device=model.root)
        num_new = len(completion.token_ids)
        only_new = model.lm_head.register_forward_pre_hook(lambda _, inputs, n=num_new: inputs[0][..., -n:, :])
        with only_new, torch.enable_grad():  # with gradients on, every op runs on the reference backend
            scores.append(model(tokens)[0].float().log_softmax(-1).cpu())
    return torch.cat(scores)


def check_logprobs(completions: Sequence[Completion], exact: Tensor, rounded: Tensor) -> str:
    """Raise unless the reported log-probabilities are about as near to `exact` as `rounded` is."""
    steps = [step for completion in completions for step in completion.logprobs]
    rows = [row for row, step in enumerate(steps) for _ in step]
    tokens = [token for step in steps for token in step]
    found = torch.tensor([logprob for step in steps for logprob in step.values()])
    error = (found - exact[rows, tokens]).abs()
    rounding = (rounded - exact)[rows, tokens].abs()
    summary = f"logprobs off by {error.mean():.2g}, at most {error.max():.2g}"
    summary += f" (the reference's rounding: {rounding.mean():.2g}, {rounding.max():.2g})"
    assert exact.std() > 0.1, "the reference's scores are flat, so they tell nothing"
    assert rounding.mean() < _MAX_ROUNDING, f"the reference disagrees with itself: {summary}"
    assert error.mean() <= _ROUNDING_MULTIPLE * rounding.mean() + _FLOAT32_ERROR, summary
    assert error.max() <= _ROUNDING_MULTIPLE * rounding.max() + _FLOAT32_ERROR, summary
    return summary


def check_greedy(completions: Sequence[Completion]) -> None:
    for completion in completions:
        for token, step in zip(completion.token_ids, completion.logprobs, strict=True):
            assert step[token] == max(step.values()), "a greedy token is not the likeliest"


def check_sampled(tokens: Tensor, exact: Tensor, params: SamplingParams) -> None:
    """Raise unless the tokens look drawn from the nucleus, where the mass above a draw averages half of `top_p`."""
    probs = (exact / params.temperature).softmax(-1)
    chosen = probs.gather(1, tokens[:, None])
    mass_above = probs.where(probs > chosen, 0).sum(-1)
    assert mass_above.max() < params.top_p + 0.05, "a sampled token is outside the nucleus"
    nucleus_mass = (mass_above + chosen[:, 0]).clamp(min=params.top_p)
    quantiles = (mass_above + chosen[:, 0] / 2) / nucleus_mass
    five_deviations = 5 / (12 * len(tokens)) ** 0.5
    assert abs(quantiles.mean() - 0.5) < five_deviations, "sampled tokens do not follow the distribution"


def compare(
    shape: Shape,
    devices: Sequence[str],
    *,
    precision: str,
    quantize: str | None = None,
    prompt_lengths: Sequence[int] = PROMPT_LENGTHS,
    params: SamplingParams = GREEDY,
    lora: bool = False,
    **options: object,
) -> str:
    """Generate with a random model of this shape, and raise if the reference disagrees. `options` go to `LLM`."""
    prompts = [random_prompts(1, length, shape.vocab_size)[0] for length in prompt_lengths]
    common = {"quantize": quantize, "max_seq_length": max(prompt_lengths) + params.max_new_tokens, "max_batch_size": 8}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "model")
        folder.mkdir()
        write_checkpoint(folder, shape, devices[0])
        adapter = None
        if lora:
            adapter = Path(name, "adapter")
            write_adapter(adapter, shape)
            options["adapters"] = {"adapter": adapter}
            params = replace(params, adapter="adapter")
        each = [replace(params, seed=seed) for seed in range(len(prompts))]
        with LLM(folder, devices=devices, precision=precision, **common, **options) as llm:
            completions = llm.generate(prompts, each)
            completions += llm.generate(prompts[0], replace(params, seed=len(prompts)))  # alone, on a cached prefix

        def reference(precision: str) -> Tensor:
            with LLM(folder, devices=devices[0], precision=precision, merge_adapter=adapter, **common) as llm:
                return reference_logprobs(llm, completions)

        exact = reference("32-true")
        summary = check_logprobs(completions, exact, reference(precision))
    if params.temperature:
        check_sampled(torch.tensor([token for each in completions for token in each.token_ids]), exact, params)
    else:
        check_greedy(completions)
    return summary
