"""The first step of loading: decide what the model is, where its weights come from and which adapters go with it."""

import warnings
from dataclasses import replace
from functools import cached_property

import torch

from litgen.checkpoints.weight_names import format_names
from litgen.errors import LitgenError, UnsupportedSettingError
from litgen.loader.loaders import CheckpointLoader, DummyLoader, InPlaceLoader, ModelLoader
from litgen.loader.transformers_loader import TransformersLoader
from litgen.lora.reader import Adapter, read_adapter, saved_adapter, trained_vocab_size
from litgen.model import GPT, Config
from litgen.model.decoder import Decoder
from litgen.model.families import is_native
from litgen.model.transformers_model import TransformersModel, build_on_meta
from litgen.model.weights import EMBEDDING, HEAD, base_weights, set_weight
from litgen.options import LLMOptions
from litgen.source import Source


def build_model(source: Source) -> Decoder:
    """Build a checkpoint's model on the meta device."""
    if not is_native(source):
        return build_on_meta(source)
    try:
        config = Config.from_checkpoint(source)
    except UnsupportedSettingError as error:
        if source.manifest is not None or source.is_litgpt:
            raise
        return _fall_back_to_transformers(source, error)
    with torch.device("meta"):
        return GPT(config)


def _fall_back_to_transformers(source: Source, cause: UnsupportedSettingError) -> TransformersModel:
    """Build a native family through transformers, unless that would ignore the setting that we lack."""
    try:
        model = build_on_meta(source)
    except LitgenError as error:
        raise LitgenError(f"{cause} {error}") from None
    if cause.key is not None and not model.has_setting(cause.key):
        raise cause
    warnings.warn(f"{cause} The model runs through transformers instead, one request at a time.", stacklevel=4)
    return model


def is_on_meta(model: Decoder) -> bool:
    """Tell whether the model has no weights. Having only some is an error."""
    parameters = dict(model.module.named_parameters())
    absent = [name for name, parameter in parameters.items() if parameter.is_meta]
    if 0 < len(absent) < len(parameters):
        raise LitgenError(
            f"The model is only partly loaded. These are still on the meta device: {format_names(absent)}."
        )
    return bool(absent)


class ResolvedModel:
    """A model with all that is needed to plan and load it. No weights have been fetched."""

    def __init__(self, model: Decoder, source: Source | None, options: LLMOptions) -> None:
        """With no `source`, the weights are the model's own, or random if it is on the meta device."""
        if options.load.merge_adapter is not None and source is None:
            raise LitgenError(
                "merge_adapter needs a checkpoint, so that no adapter is merged into the same weights twice."
            )
        self.model = model
        self.source = source
        self.options = options
        self._is_resized = self._resize_vocabulary()
        self.loader = self._choose_loader()

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        """Those for requests to choose from, by name."""
        checkpoints = self.options.adapters.adapters or {}
        return {name: read_adapter(self.model, self.source, checkpoint) for name, checkpoint in checkpoints.items()}

    @cached_property
    def merged_adapter(self) -> Adapter | None:
        """The one that applies to every request: the user's, or one that was saved beside quantised weights."""
        saved = saved_adapter(self.source)
        if self.source is None or self.source.adapter is None:
            return saved
        if saved is not None:
            raise LitgenError(
                "This checkpoint was saved with an adapter beside its quantised weights. Use adapters for another."
            )
        adapter = read_adapter(self.model, self.source, self.source.adapter)
        base_rows = Config.from_checkpoint(self.source).padded_vocab_size
        if self._is_resized and self.model.config.padded_vocab_size > base_rows:
            _check_new_tokens(adapter, self.source.adapter.name)
        return adapter

    def release_adapters(self) -> None:
        """Drop the host's copies of the adapters, once the model has its own."""
        vars(self).pop("adapters", None)
        vars(self).pop("merged_adapter", None)

    def _choose_loader(self) -> ModelLoader:
        is_blank = self.source is None and is_on_meta(self.model)
        if isinstance(self.model, TransformersModel):
            return TransformersLoader(self.model, self.source, self.options.load)
        model = self.model.require_native("loading")
        if self.source is not None:
            return CheckpointLoader(model, self.source, resize_vocab=self._is_resized)
        return DummyLoader(model) if is_blank else InPlaceLoader(model)

    def _resize_vocabulary(self) -> bool:
        """Give the model the vocabulary that the adapter to merge was trained with, if the adapter shows it."""
        if self.source is None or self.source.adapter is None:
            return False
        model = self.model.require_native("adapters")
        num_rows = trained_vocab_size(model, self.source, self.source.adapter)
        if num_rows is None:
            return False
        if num_rows != model.config.padded_vocab_size:
            _resize_embeddings(model, num_rows)
        return True


def _resize_embeddings(model: GPT, num_rows: int) -> None:
    was_tied = model.is_tied
    model.config = replace(model.config, vocab_size=num_rows, padded_vocab_size=num_rows)
    for name, weight in base_weights(model, with_tied_head=True).items():
        if name in (EMBEDDING, HEAD, "lm_head.bias"):
            set_weight(model, name, torch.empty(num_rows, *weight.shape[1:], dtype=weight.dtype, device="meta"))
    model.transformer.wte.num_embeddings = num_rows
    model.lm_head.out_features = num_rows
    if was_tied:
        model.tie_head()


def _check_new_tokens(adapter: Adapter, name: str) -> None:
    """PEFT draws at random the rows that an adapter added and did not save. Ours stay zero."""
    problem = f"The adapter {name} grew the vocabulary but did not save the"
    if HEAD not in adapter.replacements:
        raise LitgenError(
            f"{problem} head. Save it again with save_embedding_layers=True and no LoRA on the embedding."
        )
    if EMBEDDING not in adapter.replacements:
        warnings.warn(f"{problem} embedding, so the new tokens mean nothing in a prompt.", stacklevel=2)
