"""A model, its tokenizer and an engine, behind three calls: `generate`, `chat` and `stream`."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from litgen.engine.engine import Engine
from litgen.engine.request import Request
from litgen.errors import LitgenError
from litgen.generate.adapter_text import warn_if_text_differs
from litgen.generate.completion import Completion, Generation
from litgen.generate.input_processor import Conversation, InputProcessor, Prompt, is_token_list, plain
from litgen.generate.sequentially import unwrap
from litgen.loader.load import is_on_meta, model_on_meta, place, plan_in_place
from litgen.lora.reader import Adapter, read_adapter, read_adapters
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.transformers_model import TransformersModel
from litgen.options import (
    LLM_OPTIONS,
    AdapterOptions,
    ContextOptions,
    EngineOptions,
    LoadOptions,
    ParallelOptions,
    SamplingParams,
    SaveOptions,
    TextOptions,
    build,
    names_of,
    pick,
)
from litgen.planner.plan import Plan
from litgen.source import Source, as_source
from litgen.text.grammar import Grammars
from litgen.text.template import ChatTemplate, is_conversation
from litgen.text.tokenizer import Tokenizer
from litgen.validation import check_names

Params = SamplingParams | Sequence[SamplingParams] | None


def open_tokenizer(given: Tokenizer | Source | str | os.PathLike[str], chat_template: str | None) -> Tokenizer:
    if not isinstance(given, Tokenizer):
        return Tokenizer(given, chat_template=chat_template)
    if chat_template is not None:
        given = copy.copy(given)
        given.template = ChatTemplate(given.source, chat_template)
    return given


def _check_path(model: Decoder, options: dict[str, Any]) -> None:
    if not isinstance(model, TransformersModel):
        return
    kind = model.module.config.model_type
    for name in ("speculate", "prefix_cache"):
        if options.get(name):
            raise LitgenError(f"{name} is not supported on the general path, which {kind} takes.")
    logging.getLogger("litgen").warning(
        f"{kind} runs on the slower general path: through transformers, one request at a time."
    )


class LLM:
    """Load a checkpoint across devices and generate from it. It may be called from several threads.

    Args:
        checkpoint: A Hub id, a folder, a weights file in one, or a URL.
        options: `devices`, `split`, `max_memory`, `max_seq_length`, `max_batch_size`, `precision`, `quantize`,
            `adapters`, `merge_adapter`, `speculate`, `prefix_cache`, `processes`, `tensor_parallel`, `tokenizer`,
            `chat_template`, `model_config`, `revision` and `key_file`. `litgen.options` describes each.
    """

    _loading = LoadOptions()
    parallel: Any = None  # the other ranks, if there are any

    def __init__(self, checkpoint: str | os.PathLike[str] | Source, **options: Any) -> None:
        check_names(list(options), names_of(*LLM_OPTIONS))
        loading, text, parallel = pick(LoadOptions, options), pick(TextOptions, options), pick(ParallelOptions, options)
        if parallel.ranks > 1:
            from litgen.executor.distributed.executor import cluster_for

            cluster_for(parallel)
        source = as_source(checkpoint, loading)
        model = model_on_meta(source)
        self._load(model, open_tokenizer(text.tokenizer or source, text.chat_template), source, options)

    def _load(self, model: Decoder, tokenizer: Tokenizer, source: Source | None, options: dict[str, Any]) -> None:
        """Give a model on meta its weights, or random ones."""
        loading, parallel = pick(LoadOptions, options), pick(ParallelOptions, options)
        context = pick(ContextOptions, options)
        pick(EngineOptions, options)  # checked before the long load
        _check_path(model, options)
        self._loading, self._ranks = loading, parallel.tensor_parallel
        adapters = read_adapters(model, source, pick(AdapterOptions, options))
        if parallel.ranks == 1:
            plan = place(
                model, source, loading, context.max_seq_length, context.max_batch_size, None, adapters.values()
            )
        else:
            from litgen.executor.distributed.executor import Parallel

            self.parallel = Parallel(model, source, list(adapters.values()), loading, parallel, context)
            model, plan = self.parallel.share.model, self.parallel.plan
        self._open(model, tokenizer, source, plan, options, adapters)

    @classmethod
    def from_model(
        cls,
        model: torch.nn.Module,
        tokenizer: Tokenizer | str | os.PathLike[str],
        *,
        chat_template: str | None = None,
        **options: Any,
    ) -> "LLM":
        """Generate with a model that has its weights, where they are.

        `options` are `adapters`, `max_seq_length`, `max_batch_size`, `prefix_cache` and `speculate`.
        """
        check_names(list(options), names_of(AdapterOptions, ContextOptions, EngineOptions))
        gpt, context, tokenizer = unwrap(model), pick(ContextOptions, options), open_tokenizer(tokenizer, chat_template)
        _check_path(gpt, options)
        if is_on_meta(gpt):
            raise LitgenError("The model is on the meta device. Give it weights with sequential(..., checkpoint=...).")
        gpt.max_seq_length = gpt.max_seq_length  # drops its cache, and builds tables that assigned weights lack
        adapters = read_adapters(gpt, None, pick(AdapterOptions, options))
        plan = plan_in_place(gpt, context.max_seq_length, context.max_batch_size, adapters.values())
        llm = cls.__new__(cls)
        llm._open(gpt, tokenizer, None, plan, options, adapters)
        return llm

    def _open(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        source: Source | None,
        plan: Plan,
        options: dict[str, Any],
        adapters: dict[str, Adapter],
    ) -> None:
        model.module.eval()
        if isinstance(model, TransformersModel):
            model.verify_decode()
        self.tokenizer, self.plan, self.max_seq_length, self.config = tokenizer, plan, plan.length, model.config
        self._model: Any = model.module
        self._requests = InputProcessor(
            tokenizer, source or tokenizer.source, model.config.padded_vocab_size, plan.length
        )
        sequences = pick(ContextOptions, options).max_batch_size
        self.engine = Engine(model, plan, pick(EngineOptions, options), sequences, tokenizer.vocab_size, self.parallel)
        self._source = source
        if adapters:
            try:
                for name, adapter in adapters.items():
                    warn_if_text_differs(name, adapter, tokenizer)
                self.engine.add_adapters(adapters)
            except BaseException:
                self.close()
                raise

    @property
    def model(self) -> Any:
        """The `GPT`; or, on the general path, transformers' model."""
        if self._model is None:
            raise LitgenError("This LLM is closed.")
        return self._model

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continue one prompt or several, with no template. The result has `num_samples` for each, in order."""
        prompts = plain(prompts)
        inputs = (
            [prompts]
            if not isinstance(prompts, Sequence) or isinstance(prompts, str) or is_token_list(prompts)
            else prompts
        )
        if is_conversation(inputs) or any(map(is_conversation, inputs)):
            raise LitgenError("generate() takes strings or token ids. For messages, use chat().")
        return self._complete(inputs, params)

    def chat(self, messages: Conversation | Sequence[Conversation], params: Params = None) -> list[Completion]:
        """Answer one conversation or several, through the chat template."""
        inputs = [messages] if is_conversation(messages) else messages
        if not isinstance(inputs, list | tuple) or not all(map(is_conversation, inputs)):
            raise LitgenError('chat() takes a list of messages such as {"role": "user", "content": "Hello"}.')
        return self._complete(inputs, params)

    def stream(self, prompt: Prompt | Conversation, params: SamplingParams | None = None) -> Iterator[str]:
        """The text of one completion as it is generated. Closing or dropping the iterator stops the work."""
        requests = self._make([prompt], params)
        if len(requests) > 1:
            raise LitgenError("stream() gives one sample. For more, use generate() or chat().")

        def pieces() -> Iterator[str]:
            with self._running(requests) as (generation,):
                yield from generation

        return pieces()

    def start(self, prompt: Prompt | Conversation, params: SamplingParams | None = None) -> list[Generation]:
        """Queue a prompt or a conversation and return at once, with a handle for each sample."""
        return self._submit(self._make([prompt], params))

    def start_all(
        self, prompts: Sequence[Prompt], params: Params, *, grammar: str | None = None, starts_answer: bool = False
    ) -> list[Generation]:
        """Queue all the prompts or none.

        `grammar` is in llguidance's dialect of Lark. `starts_answer` says that the prompts open an assistant's turn.
        """
        return self._submit(self._make(prompts, params, grammar, starts_answer))

    def encode_chat(self, messages: Conversation, **variables: Any) -> list[int]:
        """The prompt that `chat` would make. `variables`, such as `tools`, go to the template."""
        return self.tokenizer.encode_chat(messages, max_characters=self._requests.most_characters, **variables)

    @property
    def grammars(self) -> Grammars:
        return self._requests.grammars

    @property
    def adapters(self) -> list[str]:
        """The names that requests may ask for."""
        return list(self.engine.adapters.slots)

    def add_adapter(self, name: str, checkpoint: str | os.PathLike[str]) -> None:
        """Load a PEFT adapter, also while requests run. If that fails, nothing changes."""
        self.engine.adapters.check_free(name)
        whole = unwrap(self.model if self.parallel is None else self.parallel.whole)
        adapter = read_adapter(whole, self._source, checkpoint)
        warn_if_text_differs(name, adapter, self.tokenizer)
        self.engine.add_adapters({name: adapter})

    def remove_adapter(self, name: str) -> None:
        """Requests that already have the adapter finish with it."""
        self.engine.remove_adapter(name)

    def save(self, output: str | os.PathLike[str], **options: Any) -> None:
        """Write the model as it is loaded, with its tokenizer. `options` are those of `SaveOptions`."""
        from litgen.generate import saving

        model, settings = unwrap(self.model), build(SaveOptions, options)
        if not isinstance(model, GPT):
            raise LitgenError("Saving is not supported on the general path.")
        if self.parallel is not None and self._source is not None:  # each rank's share is read again, as it was loaded
            saving.save_checkpoint(self._source, self.tokenizer, self._loading, self._ranks, output, settings)
            return
        source = self._source or self.tokenizer.source
        adapter = source.adapter and source.adapter.address[0]
        saving.write([saving.entries_in_memory(model)], model.config, self.tokenizer, source, output, settings, adapter)

    def close(self) -> None:
        """Free the cache, and the weights unless something else refers to the model."""
        self.engine.close()
        self._model = None
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make(
        self, inputs: Sequence[Any], params: Params, grammar: str | None = None, starts_answer: bool = False
    ) -> list[Request]:
        if self.engine.closed:
            raise LitgenError("This LLM is closed.")
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise LitgenError(f"There are {len(inputs)} inputs but {len(each)} SamplingParams. Give one, or one each.")
        requests = []
        for index, (prompt, own) in enumerate(zip(inputs, each, strict=True)):
            try:
                requests += self._requests.make(prompt, own, self.engine.adapters, grammar, starts_answer=starts_answer)
            except LitgenError as error:
                raise LitgenError(f"Input {index}: {error}" if len(inputs) > 1 else str(error)) from None
        return requests

    def _submit(self, requests: list[Request]) -> list[Generation]:
        generations = [Generation(self.engine, request) for request in requests]
        self.engine.submit(requests)
        return generations

    @contextmanager
    def _running(self, requests: list[Request]) -> Iterator[list[Generation]]:
        try:
            yield self._submit(requests)
        finally:
            self.engine.cancel(request for request in requests if not request.done)

    def _complete(self, inputs: Sequence[Any], params: Params) -> list[Completion]:
        with self._running(self._make(inputs, params)) as generations:
            return [generation.result() for generation in generations]
