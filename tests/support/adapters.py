"""Adapters that PEFT writes, and what PEFT computes with them."""

import copy
import warnings

import peft
import torch

from tests.support.tiny import theirs

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(folder, base, seed=0, size=0.05, **settings):
    """Returns the model that PEFT loads from the folder."""
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        config = peft.LoraConfig(task_type="CAUSAL_LM", **{"target_modules": PROJECTIONS, "lora_alpha": 12, **settings})
        model = peft.get_peft_model(copy.deepcopy(theirs(str(base))), config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) * size
        model.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(copy.deepcopy(theirs(str(base))), folder, torch_device="cpu").eval()


def assert_follows(result, model, tolerance=1e-4):
    """A greedy completion has the model's likeliest tokens and their log-probabilities at every step."""
    tokens = torch.tensor([result.prompt_token_ids + result.token_ids])
    scores = model(tokens, use_cache=False).logits[0, len(result.prompt_token_ids) - 1 : -1].log_softmax(-1)
    assert len(result.logprobs) == len(scores) > 0
    for found, expected, token in zip(result.logprobs, scores, result.token_ids, strict=True):
        assert set(found) == {token, *expected.topk(5).indices.tolist()} and token == expected[:259].argmax()
        torch.testing.assert_close(torch.tensor(list(found.values())), expected[list(found)], atol=tolerance, rtol=0)
