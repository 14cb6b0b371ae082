import pytest
import torch

from litgen import LLM, SamplingParams
from tests.support.tiny import SMALL, theirs


@pytest.mark.parametrize("name", [SMALL, "openai-community/gpt2", "EleutherAI/pythia-14m", "EleutherAI/gpt-neo-125m"])
def test_64_greedy_tokens_equal_those_of_transformers(name):
    with LLM(name, devices="cpu,cpu") as llm:
        (ours,) = llm.generate(
            "The history of the llama. " * 40 + "In", SamplingParams(temperature=0, max_new_tokens=64, ignore_eos=True)
        )
    # Each token is the likeliest after those before it, which is what greedy generation means.
    tokens = torch.tensor([ours.prompt_token_ids + ours.token_ids])
    assert theirs.__wrapped__(name)(tokens).logits[0, -65:-1].argmax(-1).tolist() == ours.token_ids
