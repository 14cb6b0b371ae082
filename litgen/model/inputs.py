"""Check the arguments of `model(token_ids, input_pos, attention_mask=...)`, since kernels trust what they are given."""

import numpy as np
import torch
from torch import Tensor

from litgen.errors import LitgenError


def check_token_tensor(token_ids: object) -> None:
    """Refuse anything but a `(B, T)` tensor of integers."""
    expected = "Token ids must be a tensor of shape (batch, tokens) that is not empty"
    if not isinstance(token_ids, Tensor):
        raise LitgenError(f"{expected}, not {type(token_ids).__name__}.")
    if token_ids.dim() != 2 or not token_ids.numel():
        raise LitgenError(f"{expected}, not {tuple(token_ids.shape)}.")
    if token_ids.is_floating_point() or token_ids.dtype == torch.bool:
        raise LitgenError(f"Token ids must be integers, not {token_ids.dtype}.")


def check_token_range(token_ids: Tensor, *, vocab_size: int, max_seq_length: int) -> None:
    """Refuse too many tokens, or one that is outside the vocabulary."""
    if token_ids.shape[1] > max_seq_length:
        raise LitgenError(f"The input has {token_ids.shape[1]} tokens, but max_seq_length is {max_seq_length}.")
    for extreme in map(int, token_ids.aminmax()):
        if not 0 <= extreme < vocab_size:
            raise LitgenError(f"Token id {extreme} is outside the model's vocabulary of {vocab_size}.")


def read_start_positions(input_pos: Tensor | None, shape: tuple[int, int], max_seq_length: int) -> np.ndarray:
    """Return the position of each row's first token, `(B,)`, for token ids of this shape."""
    batch_size, num_tokens = shape
    if input_pos is None:
        return np.zeros(batch_size, np.int64)
    positions = _to_numpy(input_pos, "input_pos")
    if positions.shape not in ((num_tokens,), (1, num_tokens), shape):
        raise LitgenError(f"input_pos has shape {positions.shape}, but the token ids have shape {shape}.")
    positions = np.broadcast_to(positions, shape)
    starts = positions[:, 0].astype(np.int64)
    if starts.min() < 0 or (positions != starts[:, None] + np.arange(num_tokens)).any():
        raise LitgenError("input_pos must count up by one from a position that is not negative.")
    last = int(positions.max())
    if last >= max_seq_length:
        raise LitgenError(f"input_pos reaches {last}, but max_seq_length is {max_seq_length}.")
    return starts


def read_attention_mask(attention_mask: Tensor | None, shape: tuple[int, int], end: int) -> np.ndarray:
    """Return True for each token and False for padding: for the new tokens, or for every position before `end`."""
    if attention_mask is None:
        return np.ones(shape, bool)
    mask = _to_numpy(attention_mask, "attention_mask")
    if mask.shape not in (shape, (shape[0], end)):
        raise LitgenError(
            f"attention_mask has shape {mask.shape}. It must cover the new tokens, {shape}, "
            f"or every position up to the last of them, {(shape[0], end)}."
        )
    if not np.isin(mask, (0, 1)).all():
        raise LitgenError("attention_mask must hold 1 for a token and 0 for padding.")
    return mask == 1


def _to_numpy(tensor: Tensor, name: str) -> np.ndarray:
    if not isinstance(tensor, Tensor):
        raise LitgenError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    return tensor.detach().cpu().double().numpy()
