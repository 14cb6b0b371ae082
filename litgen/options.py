"""Every option, once. A field here is a Python argument, a `--flag` and a key in run files."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING

from litgen.errors import LitgenError
from litgen.validation import (
    JsonObject,
    check_names,
    check_number,
    check_schema,
    check_switches,
    parse_device_sizes,
    parse_size,
)

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

PRECISIONS = {"32-true": "float32", "bf16-true": "bfloat16", "16-true": "float16"}
QUANTISATIONS = ("int8", "int4")
_MAX_SAMPLES = 10_000


def names_of(*groups: "type[DataclassInstance]") -> list[str]:
    """List the options of these groups."""
    return [option.name for group in groups for option in fields(group)]


def _build_group[Group: "DataclassInstance"](group: type[Group], values: Mapping[str, object]) -> Group:
    """Build one group of options from a mapping that holds several."""
    return group(**{name: values[name] for name in names_of(group) if name in values})


def _as_stop_strings(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, Sequence) or not all(isinstance(text, str) and text for text in strings):
        raise LitgenError(f"stop must be a string or a list of strings, none of them empty, not {given!r}.")
    return tuple(strings)


def _as_json_value(value: object) -> object:
    """Convert what JSON has no type for: a mapping that is not a `dict`, a path or a device."""
    return dict(value) if isinstance(value, Mapping) else str(value)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate.

    An unset option takes its value from the checkpoint's generation config, else a neutral one.

    Args:
        max_new_tokens: The most tokens to generate. Without it, generation runs to a stop or the end of the context.
        min_new_tokens: No end token is drawn until there are this many new tokens.
        num_samples: Completions for each prompt.
        temperature: Divides the logits. 0 always takes the likeliest token.
        top_k: Keep only this many of the likeliest tokens. 0 keeps all.
        top_p: Keep the fewest likeliest tokens whose probabilities add up to this.
        min_p: Drop tokens less likely than this share of the likeliest.
        repetition_penalty: Above 1, discourages tokens that are in the prompt or the output.
        presence_penalty: Subtracted from the logit of each token that is in the output.
        frequency_penalty: Subtracted from a token's logit for each time that it is in the output.
        stop: Strings that end a completion. They are left out of its text, and may be special tokens.
        ignore_eos: Go on past the model's end tokens.
        seed: Makes sampling repeatable.
        logprobs: Report each new token's log-probability, and those of this many of the likeliest.
        prompt_logprobs: The same for the prompt's tokens.
        json_schema: A JSON schema that the answer must follow.
        adapter: The name of one of the loaded adapters. By default the base model answers.
    """

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    num_samples: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: str | Mapping[str, object] | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens", "top_k", "logprobs", "prompt_logprobs"):
            check_number(self, name, int, 0)
        check_number(self, "num_samples", int, 1, _MAX_SAMPLES)
        check_number(self, "seed", int, -math.inf)
        check_number(self, "temperature", float, 0)
        check_number(self, "top_p", float, 0, 1)
        check_number(self, "min_p", float, 0, 1)
        check_number(self, "repetition_penalty", float, 0.001, 1000)
        check_number(self, "presence_penalty", float, -math.inf)
        check_number(self, "frequency_penalty", float, -math.inf)
        check_switches(self, "ignore_eos")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", json.dumps(check_schema(self.json_schema), ensure_ascii=False))
        if not isinstance(self.adapter, str | None):
            raise LitgenError(f"adapter must be the name of a loaded adapter, not {self.adapter!r}.")
        object.__setattr__(self, "stop", _as_stop_strings(self.stop))

    def over(self, defaults: "SamplingParams") -> "SamplingParams":
        """Return these options, with each unset one taken from `defaults`."""
        unset = [name for name, value in vars(self).items() if value is None]
        return replace(self, **{name: getattr(defaults, name) for name in unset})


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How weights are loaded and placed.

    Args:
        devices: auto (every GPU, else the CPU), a count, a name, or several such as cuda:0,cuda:1,cpu or 0,1.
            The first also holds the embedding and the head.
        split: How many blocks each device gets, such as 10,20. By default what fits and balances their work.
        max_memory: The most to take on each device, such as 24GiB,12GiB, or one size for all. By default what is free.
        quantize: int8 or int4 rounds the weights as they load.
        precision: 32-true, bf16-true or 16-true. By default the checkpoint's own.
        merge_adapter: A LoRA adapter to fold into the weights.
        model_config: A Hub id or folder whose config and tokenizer go with bare weights.
        key_file: The key that decrypts the weights.
        revision: A branch, tag or commit of a model on the Hub.
    """

    devices: int | str | Sequence[int | str] = "auto"
    split: Sequence[int] | None = None
    max_memory: int | str | Sequence[int | str] | None = None
    quantize: str | None = None
    precision: str | None = None
    merge_adapter: str | os.PathLike[str] | None = None
    model_config: str | os.PathLike[str] | None = None
    key_file: str | os.PathLike[str] | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise LitgenError(f"precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}.")
        if self.quantize not in (None, *QUANTISATIONS):
            message = f"quantize must be {' or '.join(QUANTISATIONS)}, not {self.quantize!r}."
            if str(self.quantize).startswith("bnb."):
                message += " In place of bitsandbytes, use int4."
            raise LitgenError(message)
        self.memory_limits  # noqa: B018  # for its errors

    @property
    def memory_limits(self) -> int | list[int] | None:
        """`max_memory` in bytes: one size for all devices, or one for each."""
        return None if self.max_memory is None else parse_device_sizes(self.max_memory, "max_memory")


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """How many processes share the model.

    Args:
        processes: Run the stages in this many processes. Then devices and max_memory have an entry for each rank.
        tensor_parallel: Cut each stage's matrices over this many ranks.
    """

    processes: int = 1
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        check_number(self, "processes", int, 1, 128)
        check_number(self, "tensor_parallel", int, 1, 64)

    @property
    def ranks(self) -> int:
        """The number of processes in all."""
        return self.processes * self.tensor_parallel


@dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    """Adapters for requests to choose from.

    Args:
        adapters: LoRA adapters by name, such as sql=PATH poems=HUB_ID.
    """

    adapters: Mapping[str, str | os.PathLike[str]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.adapters, Mapping | None):
            raise LitgenError(f"adapters must map names to checkpoints, not {self.adapters!r}.")


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """How text becomes tokens.

    Args:
        tokenizer: A Hub id or folder to take the tokenizer from, in place of the checkpoint.
        chat_template: A Jinja chat template, or a file that holds one, in place of the checkpoint's.
    """

    tokenizer: str | os.PathLike[str] | None = None
    chat_template: str | None = None


@dataclass(frozen=True, kw_only=True)
class ContextOptions:
    """How much runs at once.

    Args:
        max_seq_length: The most tokens in a prompt and its completion. By default the longest context that fits.
        max_batch_size: The most sequences that run at once. The rest wait.
    """

    max_seq_length: int | None = None
    max_batch_size: int = 64

    def __post_init__(self) -> None:
        check_number(self, "max_seq_length", int, 1)
        check_number(self, "max_batch_size", int, 1, 4096)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How requests are run.

    Args:
        prefix_cache: Reuse the work done on earlier prompts that begin the same way. On by default.
        speculate: Guess tokens from repeats in the text and check several in one step. The output is the same.
            On by default.
    """

    prefix_cache: bool | None = None  # `None` is on, where the model supports it
    speculate: bool | None = None

    def __post_init__(self) -> None:
        check_switches(self, *(name for name, value in vars(self).items() if value is not None))


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """How to save.

    Args:
        format: safetensors or tensorizer. By default the first, unless there is a key.
        max_shard_size: The largest safetensors file. By default 2GB.
        output_key_file: Encrypt with the 32-byte key in this file, which is created if it does not exist.
        overwrite: Replace a checkpoint that litgen saved there.
    """

    format: str | None = None
    max_shard_size: int | str | None = None
    output_key_file: str | os.PathLike[str] | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_switches(self, "overwrite")
        if self.container not in ("safetensors", "tensorizer"):
            raise LitgenError(f"format must be safetensors or tensorizer, not {self.format!r}.")
        if self.container == "safetensors" and self.output_key_file is not None:
            raise LitgenError("Only the tensorizer format can be encrypted, so leave out format.")
        if self.part_bytes is None and self.max_shard_size is not None:
            raise LitgenError("The tensorizer format has one file for each rank, so leave out max_shard_size.")

    @property
    def container(self) -> str:
        """`format`, with its default filled in."""
        if self.format:
            return self.format
        return "safetensors" if self.output_key_file is None else "tensorizer"

    @property
    def part_bytes(self) -> int | None:
        """`max_shard_size` in bytes, or `None` for a format that is not sharded by size."""
        if self.container != "safetensors":
            return None
        return parse_size("2GB" if self.max_shard_size is None else self.max_shard_size, "max_shard_size")


LLM_OPTIONS = (LoadOptions, ParallelOptions, AdapterOptions, TextOptions, ContextOptions, EngineOptions)


@dataclass(frozen=True, kw_only=True)
class LLMOptions:
    """All the options of an `LLM`, by group."""

    load: LoadOptions = field(default_factory=LoadOptions)
    parallel: ParallelOptions = field(default_factory=ParallelOptions)
    adapters: AdapterOptions = field(default_factory=AdapterOptions)
    text: TextOptions = field(default_factory=TextOptions)
    context: ContextOptions = field(default_factory=ContextOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)

    @classmethod
    def from_dict(cls, values: Mapping[str, object]) -> "LLMOptions":
        """Group options that are given by name. An unknown name is an error."""
        check_names(values, names_of(*LLM_OPTIONS))
        return cls(
            load=_build_group(LoadOptions, values),
            parallel=_build_group(ParallelOptions, values),
            adapters=_build_group(AdapterOptions, values),
            text=_build_group(TextOptions, values),
            context=_build_group(ContextOptions, values),
            engine=_build_group(EngineOptions, values),
        )

    def with_changes(self, changes: Mapping[str, object]) -> "LLMOptions":
        """Return these options with some replaced, by name."""
        return self.from_dict({**self._by_name(), **changes})

    def _by_name(self) -> dict[str, object]:
        return {name: value for group in vars(self).values() for name, value in vars(group).items()}

    def to_json(self) -> JsonObject:
        """List the options by name, with paths and devices as text, for another process's `from_dict`."""
        return json.loads(json.dumps(self._by_name(), default=_as_json_value))
