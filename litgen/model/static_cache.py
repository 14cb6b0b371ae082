"""From a rectangle of tokens, as `model(token_ids)` takes it, to flat tokens on pages."""

import numpy as np
from torch import Tensor

from litgen.errors import LitgenError
from litgen.model.config import Config
from litgen.ops.batch import READ, SPAN, WRITE, AttentionMetadata, build_metadata, pages_for

_EMPTY, _TOKEN, _PADDING = 0, 1, 2


def _on_host(tensor: Tensor, name: str) -> np.ndarray:
    if not isinstance(tensor, Tensor):
        raise LitgenError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    return tensor.detach().cpu().double().numpy()


class Rows:
    """What each slot of each row's cache holds. Row r owns its own run of pages, and padding takes no room in them."""

    def __init__(self, config: Config, rows: int, length: int) -> None:
        self._config = config
        self.slots = np.full((rows, length), _EMPTY, np.int8)

    @property
    def pages(self) -> int:
        return len(self.slots) * pages_for(self.slots.shape[1])

    @property
    def pools(self) -> dict[str, int]:
        """Sliding blocks keep every page too, since a call may go back to any position."""
        return {"full": self.pages, "sliding": self.pages, "recurrent": len(self.slots)}

    def grown(self, rows: int) -> "Rows":
        larger = Rows(self._config, rows, self.slots.shape[1])
        larger.slots[: len(self.slots)] = self.slots
        return larger

    def place(
        self, shape: tuple[int, int], input_pos: Tensor | None, mask: Tensor | None
    ) -> tuple[AttentionMetadata, "Rows"]:
        """Lay out new tokens. Also returns the state to adopt once they are written."""
        rows, count = shape
        starts = self._starts(shape, input_pos)
        after = self.grown(len(self.slots))
        kinds = None if mask is None else self._kinds(mask, shape, int(starts.max()) + count)
        positions = np.empty(shape, np.int32)
        offsets = np.zeros((rows, 1), np.int32)
        for row, start in enumerate(starts):
            slots, end = after.slots[row], start + count
            if "recurrent" in self._config.block_kinds and 0 < start < np.count_nonzero(slots):
                raise LitgenError(f"A recurrent state cannot go back to position {start}. Start again from 0.")
            if (slots[:start] == _EMPTY).any():
                held = np.count_nonzero(slots)
                raise LitgenError(
                    f"input_pos starts at {start}, but the cache holds only {held} positions of row {row}."
                )
            if kinds is None or kinds.shape[1] == count:
                slots[start:end] = _TOKEN if kinds is None else kinds[row]
            elif (kinds[row, :start] == slots[:start]).all():
                slots[start:end] = kinds[row, start:end]
            else:
                raise LitgenError(f"attention_mask changes which cached positions of row {row} are padding.")
            slots[end:] = _EMPTY
            real = slots[:end] == _TOKEN
            positions[row] = np.where(real, real.cumsum() - 1, -1)[start:]
            if 0 < (switch := self._config.longrope_threshold) < real.sum():
                if 0 < real[:start].sum() <= switch:
                    raise LitgenError(f"This model's angles change past {switch} tokens. Start again from position 0.")
                offsets[row] = switch
        tables = np.arange(rows).repeat(count) * pages_for(self.slots.shape[1])
        pages = np.arange(self.pages)[:, None].repeat(self._config.page_groups, 1)
        angles, states = (positions + offsets).ravel(), self._states(positions)
        return build_metadata(positions.ravel(), tables, pages, rope_indices=angles, states=states), after

    @staticmethod
    def _states(positions: np.ndarray) -> np.ndarray:
        states = np.full((*positions.shape, 3), -1)
        states[..., SPAN] = 0
        for row, live in enumerate(map(np.flatnonzero, positions >= 0)):
            if len(live):
                states[row, live[0], [SPAN, READ]] = live[-1] + 1 - live[0], row if positions[row, live[0]] else -1
                states[row, live[-1], WRITE] = row
        return states.reshape(-1, 3)

    def _starts(self, shape: tuple[int, int], input_pos: Tensor | None) -> np.ndarray:
        if input_pos is None:
            return np.zeros(shape[0], np.int64)
        given = _on_host(input_pos, "input_pos")
        if given.shape not in (shape[1:], (1, shape[1]), shape):
            raise LitgenError(f"input_pos has shape {given.shape}, but the token ids have shape {shape}.")
        given = np.broadcast_to(given, shape)
        starts = given[:, 0].astype(np.int64)
        if starts.min() < 0 or (given != starts[:, None] + np.arange(shape[1])).any():
            raise LitgenError("input_pos must count up by one from a position that is not negative.")
        if (last := int(given.max())) >= self.slots.shape[1]:
            raise LitgenError(f"input_pos reaches {last}, but max_seq_length is {self.slots.shape[1]}.")
        return starts

    @staticmethod
    def _kinds(mask: Tensor, shape: tuple[int, int], end: int) -> np.ndarray:
        given = _on_host(mask, "attention_mask")
        if given.shape not in (shape, (shape[0], end)):
            raise LitgenError(
                f"attention_mask has shape {given.shape}. It must cover the new tokens, {shape}, "
                f"or every position up to the last of them, {(shape[0], end)}."
            )
        if not np.isin(given, (0, 1)).all():
            raise LitgenError("attention_mask must hold 1 for a token and 0 for padding.")
        return np.where(given == 1, _TOKEN, _PADDING)
