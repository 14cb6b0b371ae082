"""Read the keys of a GGUF file that start with its architecture's name, and account for those that nothing read."""

import warnings

from litgen.errors import LitgenError
from litgen.source.gguf.header import Numbers
from litgen.source.gguf.model import GgufModel

# Keys that change the maths, each with the value at which it does not. An architecture that follows one has read it.
_NEUTRAL: dict[str, object] = {
    "attention.causal": True, "attention.clamp_kqv": 0, "attention.max_alibi_bias": 0, "attention.scale": 0,
    "attention.rope_pattern": None, "attention.temperature_scale": 0, "attention.sliding_window": 0,
    "attn_logit_softcapping": 0, "final_logit_softcapping": 0,
    "logit_scale": 1, "embedding_scale": 1, "residual_scale": 1,
    "expert_count": 0, "expert_shared_count": 0, "expert_weights_scale": 1, "expert_gating_func": 1,
    "rope.scaling.alpha": 0, "rope.scaling.attn_factor": 1, "rope.scaling.yarn_log_multiplier": 0,
    "rope.scaling.yarn_ext_factor": 1, "realtime.delay_tokens": 0, "decision.type": None,
}  # fmt: skip
# These describe other modalities or uses, or repeat what the tensors show.
_HARMLESS = (
    "vocab_size", "feed_forward_length", "expert_used_count", "rope.dimension_sections", "rope.scaling.finetuned",
    "n_deepstack_layers", "pooling_type", "classifier.", "vision.", "audio.", "mm.",
)  # fmt: skip


class Hyperparameters:
    """A file's settings, by their keys without the architecture: `block_count` for `llama.block_count`."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self._prefix = f"{model.architecture}."
        self._unread = {key for key in model.metadata if key.startswith(self._prefix)}

    def _take(self, key: str) -> str:
        self._unread.discard(self._prefix + key)
        return self._prefix + key

    def find[T: (bool, int, float, str)](self, key: str, kind: type[T]) -> T | None:
        return self.model.find(self._take(key), kind)

    def get[T: (bool, int, float, str)](self, key: str, default: T) -> T:
        return self.model.get(self._take(key), default)

    def require[T: (bool, int, float, str)](self, key: str, kind: type[T]) -> T:
        return self.model.require(self._take(key), kind)

    def size(self, key: str, default: int | None = None) -> int:
        """Return a positive whole number. It may be listed for each block, if it is the same for all."""
        if self.is_list(key) and len(values := set(self.numbers(key))) == 1:
            size = int(values.pop())
        elif default is None:
            size = self.require(key, int)
        else:
            size = self.get(key, default)
        if size <= 0:
            raise self.unsupported(key, size)
        return size

    def is_list(self, key: str) -> bool:
        return isinstance(self.model.metadata.get(self._prefix + key), Numbers)

    def numbers(self, key: str) -> list[float]:
        return self.model.numbers(self._take(key))

    def has_tensor(self, name: str) -> bool:
        return name in self.model.tensors

    def unsupported(self, key: str, value: object) -> LitgenError:
        shown = "a list" if isinstance(value, Numbers) else f"{value!r:.40}"
        return LitgenError(f"{self.model.name} sets {self._prefix}{key} to {shown}, which is not supported.")

    def expect(self, key: str, expected: int) -> None:
        """Refuse any other value of a key that has only one that we follow."""
        value = self.get(key, expected)
        if value != expected:
            raise self.unsupported(key, value)

    def check_all_read(self) -> None:
        """Refuse an unread key that is known to change the answer, and name those that are not known."""
        unknown = []
        for full_key in sorted(self._unread):
            key = full_key.removeprefix(self._prefix)
            value = self.model.metadata[full_key]
            if key in _NEUTRAL and value != _NEUTRAL[key]:
                raise self.unsupported(key, value)
            if key not in _NEUTRAL and not key.startswith(_HARMLESS):
                unknown.append(full_key)
        if unknown:
            notice = f"Ignoring keys of {self.model.name} that the model does not use: {', '.join(unknown)}."
            warnings.warn(notice, stacklevel=1)
