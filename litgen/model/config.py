"""A model's shape and maths, as plain data. Fields that LitGPT also has keep its names and defaults."""

import math
import os
from dataclasses import dataclass, field, fields
from typing import Any

from litgen.errors import LitgenError, UnsupportedSettingError
from litgen.model.families import family_of, litgpt
from litgen.model.families.family import ORIGINAL_MAX_POSITIONS
from litgen.model.families.limits import MAX_CONTEXT, check_limit, check_sizes
from litgen.model.families.rope import check_scaling
from litgen.model.presets import PRESETS
from litgen.ops.batch import MAX_CONV_KERNEL_SIZE, MAX_KEY_SIZE, GatedDeltaSpec
from litgen.ops.reference import ACTIVATIONS
from litgen.options import LoadOptions
from litgen.source import Source, as_source

BLOCK_KINDS = ("full", "sliding", "recurrent")  # what a block keeps: every key, a window of them, or a state
_SIZES = (
    "block_size",
    "n_layer",
    "n_embd",
    "vocab_size",
    "padding_multiple",
    "n_head",
    "recurrent_key_heads",
    "recurrent_value_heads",
    "recurrent_key_size",
    "recurrent_value_size",
    "conv_size",
    "query_scale_period",
    "qk_rope_head_dim",
    "n_expert_groups",
    "n_topk_groups",
)
_OPTIONAL_SIZES = (
    "padded_vocab_size",
    "embedding_size",
    "head_size",
    "n_query_groups",
    "intermediate_size",
    "sliding_window_size",
    "moe_intermediate_size",
    "shared_expert_size",
    "full_head_size",
    "full_n_query_groups",
    "kv_lora_rank",
    "q_lora_rank",
    "v_head_dim",
    "shared_kv_intermediate_size",
    "per_layer_embedding_size",
    "per_layer_vocab_size",
)
_NUMBERS = ("norm_eps", "rotary_percentage", "rope_base", "query_scale_beta", "routed_scaling_factor", "swiglu_alpha")
_OPTIONAL_NUMBERS = ("attention_scores_scalar", "rope_local_base_freq", "swiglu_limit", "final_logit_softcapping")
# A field that is set needs these other fields to be set, and cannot go with those.
_NEEDS = {
    "shared_attention_norm": ("parallel_residual",),
    "norm_qk_across_heads": ("norm_qk",),
    "norm_v": ("norm_qk",),
    "parallel_experts": ("n_expert", "scale_block_output"),
    "per_layer_embedding_size": ("scale_block_output",),
}
_EXCLUDES = {
    "norm_qk_across_heads": ("norm_v", "norm_offset", "n_shared_kv_blocks"),
    "scale_block_output": ("parallel_residual", "norm_after"),
    "kv_lora_rank": (
        "norm_qk", "attention_gate", "attention_sinks", "scale_attention_by_layer", "query_scale_beta", "alibi",
        "sliding_window_size", "full_head_size", "n_shared_kv_blocks",
    ),
}  # fmt: skip
_MAX_NUMBER = 1e18


@dataclass
class Config:
    """The shape and maths of a `GPT`. Read one from a checkpoint, take a preset, or give the fields by keyword.

    Example:
        >>> from litgen import Config
        >>> config = Config.from_name("SmolLM2-135M", n_layer=2)
        >>> config.n_embd, config.head_size
        (576, 64)

    A field whose default is `None` is worked out from the others, or else is turned off. Bad values raise a
    `LitgenError`.

    Attributes:
        name: What messages call the model.
        block_size: The longest context, in tokens.
        n_layer: The number of blocks.
        n_embd: The hidden size.
        vocab_size: The number of tokens.
        padding_multiple: `vocab_size` is rounded up to this for `padded_vocab_size`.
        padded_vocab_size: The rows of the embedding and the head.
        embedding_size: Their width. If it is not `n_embd`, projections lead from one to the other.
        scale_embeddings: Multiply embeddings by the square root of `n_embd`.
        embedding_norm: Norm the embeddings.
        per_layer_embedding_size: The width of a further embedding of each token for each block, as in Gemma 4.
        per_layer_vocab_size: The rows of its table; by default `padded_vocab_size`.
        norm_class_name: "LayerNorm" or "RMSNorm".
        norm_eps: Added to the variance in every norm.
        norm_offset: Added to a norm's weights, as in Gemma.
        norm_after: Norm each residual sum, in place of each sublayer's input.
        post_attention_norm: Norm attention's output before it is added.
        post_mlp_norm: Norm the MLP's output before it is added.
        scale_block_output: Multiply each block's output by a learned number, as in Gemma 4.
        final_norm: Norm the last block's output.
        parallel_residual: Attention and the MLP both read the block's input.
        shared_attention_norm: They also read it through one norm.
        bias: Give the blocks' linear layers a bias.
        n_head: The number of query heads.
        head_size: The width of a head; by default `n_embd / n_head`.
        n_query_groups: The number of key and value heads; by default `n_head`.
        attn_bias: Give `qkv` a bias even without `bias`.
        proj_bias: Give attention's output a bias; by default as `bias`.
        norm_qk: Apply an RMS norm to each query and key.
        norm_qk_across_heads: Make it one norm over all of a token's queries, and one over all its keys.
        norm_v: Also apply an RMS norm, with no weight, to each value.
        attention_sinks: Give each head a learned score that joins the softmax and has no value.
        attention_gate: Multiply attention's output by a sigmoid gate.
        attention_scores_scalar: Scores are divided by its square root; by default `head_size`.
        scale_attention_by_layer: Also divide them by the block's number, counted from 1.
        query_scale_beta: Multiply queries by `1 + beta * log(1 + position // query_scale_period)`.
        query_scale_period: See `query_scale_beta`.
        full_head_size: The width of a head in blocks with full attention; by default `head_size`.
        full_n_query_groups: Their key and value heads; by default `n_query_groups`.
        full_k_eq_v: Their values come from the keys' projection. `qkv` then holds those rows twice.
        n_shared_kv_blocks: So many blocks at the end take the keys and values of the last earlier one of their kind.
        kv_lora_rank: The size of the latent that latent attention caches for each token, in place of keys and values.
        q_lora_rank: The size of a bottleneck on the way to its queries.
        qk_rope_head_dim: How many of its `head_size` values are rotated. They come last.
        v_head_dim: The width of its value heads; by default `head_size`.
        rope_interleave: It rotates neighbouring values, in place of halves.
        block_kinds: "full", "sliding" or "recurrent" for each block. By default all slide if there is a window.
        sliding_window_size: The tokens that a sliding block sees, its own included.
        recurrent_key_heads: The query and key heads of a recurrent (Gated DeltaNet) block.
        recurrent_value_heads: Its value heads.
        recurrent_key_size: The width of its query and key heads.
        recurrent_value_size: The width of its value heads.
        conv_size: The length of its convolution.
        rotary_percentage: The fraction of each head that is rotated, from 0 to 1.
        rope_base: The rotary base, which transformers calls `rope_theta`.
        rope_scaling: As in transformers: `rope_type` and that type's settings.
        rope_local_base_freq: A separate base for sliding blocks, which are then not scaled.
        learned_positions: Add a learned embedding of each position.
        alibi: Add ALiBi's biases to the scores.
        mlp_class_name: "GptNeoxMLP", or the gated "LLaMAMLP".
        intermediate_size: The MLP's hidden size; by default `4 * n_embd`.
        activation: By default "silu" in a gated MLP, and "gelu" in a plain one.
        mlp_bias: Give the MLP biases; by default as `bias`.
        shared_kv_intermediate_size: The MLP's hidden size in the `n_shared_kv_blocks`; by default as in the others.
        n_expert: The routed experts in each block, or 0 for a dense model.
        n_expert_per_token: How many of them a token takes.
        moe_intermediate_size: An expert's hidden size; by default `intermediate_size`.
        norm_topk_prob: Scale the chosen experts' weights to add up to one.
        router_scoring: "softmax", or "sigmoid" with a learned bias that steers only the choice.
        router_bias: Give the router's linear layer a bias.
        n_expert_groups: The groups that sigmoid routing divides the experts into.
        n_topk_groups: How many of them a token chooses from.
        routed_scaling_factor: Multiplies the chosen experts' weights.
        swiglu_limit: Give the experts gpt-oss's activation, which clamps its inputs here.
        swiglu_alpha: The slope of its sigmoid.
        shared_expert_size: The hidden size of an expert that every token takes.
        shared_expert_gate: Weigh that expert by a sigmoid gate.
        parallel_experts: Blocks have the experts beside an MLP, each with norms of its own, as in Gemma 4.
        dense_blocks: The indices of blocks that have an MLP in place of experts.
        lm_head_bias: Give the head a bias.
        final_logit_softcapping: Squash the logits to within this, by `tanh`.
        tie_embeddings: The head uses the embedding's weight.
    """

    name: str = ""
    block_size: int = 4096
    n_layer: int = 16
    n_embd: int = 4096
    vocab_size: int = 50254
    padding_multiple: int = 512
    padded_vocab_size: int = None  # type: ignore[assignment]
    embedding_size: int = None  # type: ignore[assignment]
    scale_embeddings: bool = False
    embedding_norm: bool = False

    norm_class_name: str = "LayerNorm"
    norm_eps: float = 1e-5
    norm_offset: float = 0.0
    norm_after: bool = False
    post_attention_norm: bool = False
    post_mlp_norm: bool = False
    final_norm: bool = True
    parallel_residual: bool = True
    shared_attention_norm: bool = False
    bias: bool = True

    n_head: int = 32
    head_size: int = None  # type: ignore[assignment]
    n_query_groups: int = None  # type: ignore[assignment]
    attn_bias: bool = False
    proj_bias: bool = None  # type: ignore[assignment]
    norm_qk: bool = False
    attention_gate: bool = False
    attention_scores_scalar: float | None = None
    scale_attention_by_layer: bool = False

    block_kinds: list[str] = None  # type: ignore[assignment]
    sliding_window_size: int | None = None
    recurrent_key_heads: int = 16
    recurrent_value_heads: int = 32
    recurrent_key_size: int = 128
    recurrent_value_size: int = 128
    conv_size: int = 4

    rotary_percentage: float = 0.25
    rope_base: float = 10000
    rope_scaling: dict[str, Any] | None = None
    rope_local_base_freq: float | None = None
    learned_positions: bool = False
    alibi: bool = False

    mlp_class_name: str = "GptNeoxMLP"
    intermediate_size: int = None  # type: ignore[assignment]
    activation: str = None  # type: ignore[assignment]
    mlp_bias: bool = None  # type: ignore[assignment]

    n_expert: int = 0
    n_expert_per_token: int = 0
    moe_intermediate_size: int = None  # type: ignore[assignment]
    norm_topk_prob: bool = False
    shared_expert_size: int | None = None
    dense_blocks: list[int] = field(default_factory=list)

    lm_head_bias: bool = False
    tie_embeddings: bool = False

    per_layer_embedding_size: int | None = None
    per_layer_vocab_size: int | None = None
    scale_block_output: bool = False
    final_logit_softcapping: float | None = None

    norm_qk_across_heads: bool = False
    norm_v: bool = False
    attention_sinks: bool = False
    query_scale_beta: float = 0.0
    query_scale_period: int = 8192
    full_head_size: int | None = None
    full_n_query_groups: int | None = None
    full_k_eq_v: bool = False
    n_shared_kv_blocks: int = 0
    shared_kv_intermediate_size: int | None = None

    kv_lora_rank: int | None = None
    q_lora_rank: int | None = None
    qk_rope_head_dim: int = 64
    v_head_dim: int | None = None
    rope_interleave: bool = False

    router_scoring: str = "softmax"
    router_bias: bool = False
    n_expert_groups: int = 1
    n_topk_groups: int = 1
    routed_scaling_factor: float = 1.0
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.702
    shared_expert_gate: bool = True
    parallel_experts: bool = False

    def __post_init__(self) -> None:
        self._check_sizes()
        self._check_numbers()
        self._limit_context()
        self._fill_defaults()
        self._check_maths()
        self._check_combinations()
        self._check_blocks()
        self._check_experts()

    def _check_sizes(self) -> None:
        for name in _SIZES + _OPTIONAL_SIZES:
            value = getattr(self, name)
            if value is None and name in _OPTIONAL_SIZES:
                continue
            if type(value) is not int or value <= 0:
                raise LitgenError(f"The config's {name} must be a positive integer, not {value!r}.")
        check_sizes(vars(self))

    def _limit_context(self) -> None:
        if self.learned_positions:  # the context is then the size of a weight
            check_limit("context length", self.block_size, MAX_CONTEXT)
        self.block_size = min(self.block_size, MAX_CONTEXT)
        if self.sliding_window_size:
            self.sliding_window_size = min(self.sliding_window_size, MAX_CONTEXT)

    def _fill_defaults(self) -> None:
        if self.head_size is None and self.n_embd % self.n_head:
            raise LitgenError(f"n_embd ({self.n_embd}) does not divide into n_head ({self.n_head}) heads.")
        padded = math.ceil(self.vocab_size / self.padding_multiple) * self.padding_multiple
        self.padded_vocab_size = self.padded_vocab_size or padded
        self.vocab_size = min(self.vocab_size, self.padded_vocab_size)
        self.embedding_size = self.embedding_size or self.n_embd
        self.head_size = self.head_size or self.n_embd // self.n_head
        self.n_query_groups = self.n_query_groups or self.n_head
        self.intermediate_size = self.intermediate_size or 4 * self.n_embd
        self.moe_intermediate_size = self.moe_intermediate_size or self.intermediate_size
        if not self.activation:
            self.activation = "silu" if self.mlp_class_name == "LLaMAMLP" else "gelu"
        if self.mlp_bias is None:
            self.mlp_bias = self.bias
        if self.proj_bias is None:
            self.proj_bias = self.bias
        if not self.block_kinds:
            kind = "sliding" if self.sliding_window_size else "full"
            self.block_kinds = [kind] * self.n_layer
        self.block_kinds = list(self.block_kinds)[: self.n_layer]

    def _check_numbers(self) -> None:
        for name in _NUMBERS + _OPTIONAL_NUMBERS:
            value = getattr(self, name)
            if value is None and name in _OPTIONAL_NUMBERS:
                continue
            if not isinstance(value, int | float) or not 0 <= value < _MAX_NUMBER:
                raise LitgenError(
                    f"The config's {name} must be a number that is not negative or huge, not {value!r:.30}."
                )
        for name, value in (self.rope_scaling or {}).items():
            if isinstance(value, int | float) and not abs(value) < _MAX_NUMBER:
                raise LitgenError(f"The config's rotary {name} must be of an ordinary size, not {value!r:.30}.")
        for name in ("n_expert", "n_expert_per_token", "n_shared_kv_blocks"):
            value = getattr(self, name)
            if type(value) is not int or value < 0:
                raise LitgenError(f"The config's {name} must be a count, not {value!r:.30}.")

    def _check_maths(self) -> None:
        choices = {
            "norm_class_name": ("LayerNorm", "RMSNorm"),
            "mlp_class_name": ("GptNeoxMLP", "LLaMAMLP"),
            "activation": tuple(ACTIVATIONS),
            "router_scoring": ("softmax", "sigmoid"),
        }
        for name, supported in choices.items():
            value = getattr(self, name)
            if value not in supported:
                raise UnsupportedSettingError(f"{name} {value!r} is not supported; it can be {', '.join(supported)}.")
        for name in ("n_query_groups", "full_n_query_groups"):
            if self.n_head % (getattr(self, name) or 1):
                raise LitgenError(f"n_head ({self.n_head}) is not a multiple of {name} ({getattr(self, name)}).")
        for head_size in (self.head_size, self.full_head_size or self.head_size):
            rotary_size = self.rotary_size_for(head_size)
            if rotary_size % 2 or rotary_size > head_size:
                setting = "qk_rope_head_dim" if self.kv_lora_rank else f"rotary_percentage {self.rotary_percentage}"
                raise LitgenError(
                    f"{setting} would rotate {rotary_size} of a head's {head_size} values; "
                    "that must be an even number of them."
                )
        if self.rope_scaling is not None:
            check_scaling(self.rope_scaling, self.rotary_size)
            self.check_dynamic_rope(self.block_size)
        if self.norm_qk and self.norm_class_name != "RMSNorm":
            raise LitgenError("norm_qk is supported only with RMSNorm.")

    def _check_combinations(self) -> None:
        for name, others in _NEEDS.items():
            for other in others:
                if getattr(self, name) and not getattr(self, other):
                    raise LitgenError(f"{name} needs {other}.")
        for name, others in _EXCLUDES.items():
            for other in others:
                if getattr(self, name) and getattr(self, other):
                    raise UnsupportedSettingError(f"{name} is not supported together with {other}.")
        if self.kv_lora_rank and self.qk_rope_head_dim == self.head_size:
            raise LitgenError("Latent attention needs a head_size larger than qk_rope_head_dim.")
        if self.full_head_size and "sliding" in self.block_kinds and not self.rope_local_base_freq:
            raise LitgenError("full_head_size needs rope_local_base_freq, for the sliding blocks' own rotary tables.")
        if self.padded_vocab_size > (self.per_layer_vocab_size or self.padded_vocab_size):
            raise LitgenError(
                f"The per-layer embedding has {self.per_layer_vocab_size} rows, "
                f"too few for a vocabulary of {self.padded_vocab_size}."
            )

    def check_dynamic_rope(self, length: int) -> None:
        """Refuse a context in which dynamic rotary scaling would take effect."""
        scaling = self.rope_scaling or {}
        if scaling.get("rope_type") == "dynamic" and length > scaling[ORIGINAL_MAX_POSITIONS]:
            raise LitgenError(
                f"A context of {length} tokens is too long: dynamic rotary scaling is supported up to the trained "
                f"{scaling[ORIGINAL_MAX_POSITIONS]}. Past that, its result depends on which tokens were cached. "
                "For a longer context, set the type of scaling in the config to yarn."
            )

    def _check_blocks(self) -> None:
        if unknown := set(self.block_kinds) - set(BLOCK_KINDS):
            raise LitgenError(f"Blocks of kind {', '.join(map(str, unknown))} are not supported.")
        if len(self.block_kinds) < self.n_layer:
            raise LitgenError(f"The config gives the kinds of {len(self.block_kinds)} blocks, but has {self.n_layer}.")
        if "sliding" in self.block_kinds and not self.sliding_window_size:
            raise LitgenError("The config has sliding blocks, but no size for their window.")
        first_shared = max(self.n_layer - self.n_shared_kv_blocks, 0)
        sources = set(self.block_kinds[:first_shared]) - {"recurrent"}
        if not sources.issuperset(self.block_kinds[first_shared:]):
            raise LitgenError(
                f"n_shared_kv_blocks is {self.n_shared_kv_blocks}, "
                "but each of those needs an earlier attention block of its kind to share with."
            )
        shape = self.recurrence
        if (
            shape.num_value_heads % shape.num_key_heads
            or shape.key_size > MAX_KEY_SIZE
            or shape.conv_kernel_size > MAX_CONV_KERNEL_SIZE
        ):
            raise LitgenError(
                f"Recurrent blocks need whole groups of heads, keys of at most {MAX_KEY_SIZE} values and a "
                f"convolution of at most {MAX_CONV_KERNEL_SIZE} taps, but the config has {shape}."
            )

    def _check_experts(self) -> None:
        if not self.n_expert:
            return
        if self.n_expert_groups > 1:
            if self.router_scoring != "sigmoid":
                raise LitgenError("n_expert_groups is supported only with a router_scoring of sigmoid.")
            if self.n_expert % self.n_expert_groups or self.n_expert < 2 * self.n_expert_groups:
                raise LitgenError(
                    f"{self.n_expert} experts do not make n_expert_groups ({self.n_expert_groups}) of two or more."
                )
        if self.n_topk_groups > self.n_expert_groups:
            raise LitgenError(f"n_topk_groups is {self.n_topk_groups}, but there are {self.n_expert_groups} groups.")
        num_eligible = self.n_expert // self.n_expert_groups * self.n_topk_groups
        if not 1 <= self.n_expert_per_token <= num_eligible:
            raise LitgenError(
                f"n_expert_per_token is {self.n_expert_per_token}, but there are {num_eligible} experts to choose from."
            )

    def is_recurrent(self, block_index: int) -> bool:
        """Tell whether a block keeps a recurrent state in place of keys and values."""
        return self.block_kinds[block_index] == "recurrent"

    def window_of(self, block_index: int) -> int | None:
        """Return the size of a block's sliding window, or `None` if it has none."""
        if self.block_kinds[block_index] != "sliding":
            return None
        return self.sliding_window_size

    def head_size_of(self, block_index: int) -> int:
        """Return the width of a block's heads."""
        if self.full_head_size and self.block_kinds[block_index] == "full":
            return self.full_head_size
        return self.head_size

    def kv_heads_of(self, block_index: int) -> int:
        """Count a block's key and value heads."""
        if self.full_n_query_groups and self.block_kinds[block_index] == "full":
            return self.full_n_query_groups
        return self.n_query_groups

    def qkv_rows_of(self, block_index: int) -> list[int]:
        """Count the rows of a block's `qkv` that make queries, keys and values."""
        kv_heads = self.kv_heads_of(block_index)
        return [heads * self.head_size_of(block_index) for heads in (self.n_head, kv_heads, kv_heads)]

    def reuses_kv(self, block_index: int) -> bool:
        """Tell whether a block takes its keys and values from an earlier one."""
        return block_index >= self.n_layer - self.n_shared_kv_blocks

    def lends_kv(self, block_index: int) -> bool:
        """Tell whether later blocks take a block's keys and values."""
        kind = self.block_kinds[block_index]
        if self.reuses_kv(block_index) or kind not in self.block_kinds[block_index + 1 :]:
            return False
        return self.reuses_kv(self.block_kinds.index(kind, block_index + 1))

    @property
    def recurrence(self) -> GatedDeltaSpec:
        """The shape of the recurrent blocks."""
        return GatedDeltaSpec(
            num_key_heads=self.recurrent_key_heads,
            num_value_heads=self.recurrent_value_heads,
            key_size=self.recurrent_key_size,
            value_size=self.recurrent_value_size,
            conv_kernel_size=self.conv_size,
        )

    @property
    def qkv_rows(self) -> list[int]:
        """The rows of `qkv` that make queries, keys and values, where all blocks' heads are alike."""
        return [heads * self.head_size for heads in (self.n_head, self.n_query_groups, self.n_query_groups)]

    @property
    def longrope_threshold(self) -> int:
        """The length past which LongRoPE rotates a whole sequence by its long factors, or 0 without LongRoPE."""
        scaling = self.rope_scaling or {}
        if scaling.get("rope_type") != "longrope":
            return 0
        return scaling[ORIGINAL_MAX_POSITIONS]

    @property
    def rotary_size(self) -> int:
        """How many of a head's values are rotated, in a block with full attention."""
        return self.rotary_size_for(self.full_head_size or self.head_size)

    def rotary_size_for(self, head_size: int) -> int:
        """Count the values that are rotated in a head of this width."""
        if self.kv_lora_rank:
            return self.qk_rope_head_dim
        return int(self.rotary_percentage * head_size)

    @classmethod
    def from_name(cls, name: str, **overrides: object) -> "Config":
        """Return a preset, with no download.

        Args:
            name: "pythia-14m", "gpt2", "SmolLM2-135M", "Llama-3.2-1B" or "Llama-3.1-8B".
            **overrides: Fields to change.
        """
        if name not in PRESETS:
            raise LitgenError(
                f"There is no preset {name!r}; there are {', '.join(PRESETS)}. Config.from_checkpoint reads any other."
            )
        return cls._with_overrides({"name": name, **PRESETS[name]}, overrides)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: str | os.PathLike[str] | Source, *, revision: str | None = None, **overrides: object
    ) -> "Config":
        """Read a checkpoint's config. No weights are fetched.

        Args:
            checkpoint: A Hub id or a local path.
            revision: A branch, tag or commit on the Hub.
            **overrides: Fields to change.
        """
        source = as_source(checkpoint, LoadOptions(revision=revision))
        family, settings = family_of(source)
        check_sizes(settings)
        try:
            values = family.read_config(settings)
            if family is litgpt.FAMILY:  # whose keys are the file's own
                values = litgpt.without_unknown_keys(values, {entry.name for entry in fields(cls)})
            return cls._with_overrides({"name": source.name, **values}, overrides)
        except LitgenError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise LitgenError(f"The config of {source.name} has a value of the wrong type or range: {error}") from error

    @classmethod
    def _with_overrides(cls, values: dict[str, Any], overrides: dict[str, object]) -> "Config":
        if unknown := overrides.keys() - {entry.name for entry in fields(cls)}:
            raise LitgenError(f"Config has no field {', '.join(sorted(unknown))}.")
        return cls(**{**values, **overrides})
