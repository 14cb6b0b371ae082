"""A model, its tokenizer and an engine, behind three calls: `generate`, `chat` and `stream`."""

import copy
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Never, Self, cast

import torch
from torch import nn

from litgen.engine.config import SchedulerConfig
from litgen.engine.engine import Engine, EngineStats
from litgen.engine.request import Request
from litgen.errors import LitgenError
from litgen.executor.factory import adopt_model, load_executor
from litgen.executor.sampler import Sampler
from litgen.generate.adapter_text import warn_if_text_differs
from litgen.generate.completion import Completion, Generation
from litgen.generate.input_processor import Conversation, InputProcessor, Prompt, is_token_list, to_list
from litgen.generate.sequentially import unwrap
from litgen.loader.resolve import ResolvedModel, build_model, is_on_meta
from litgen.lora.reader import read_adapter
from litgen.model import Config
from litgen.model.decoder import Decoder
from litgen.ops.memory import peak_memory
from litgen.options import (
    AdapterOptions,
    ContextOptions,
    EngineOptions,
    LLMOptions,
    ParallelOptions,
    SamplingParams,
    SaveOptions,
    names_of,
)
from litgen.planner.plan import Plan
from litgen.source import Source, as_source
from litgen.text.grammar import Grammars
from litgen.text.template import ChatTemplate, is_conversation
from litgen.text.tokenizer import Tokenizer
from litgen.validation import check_names

Params = SamplingParams | Sequence[SamplingParams] | None
Name = str | os.PathLike[str]  # of a checkpoint: a Hub id, a path or a URL


def launched_ranks(parallel: ParallelOptions) -> AbstractContextManager[None]:
    """Enclose a command that `torchrun` or `srun` started on several ranks. Only the first runs what is inside."""
    from litgen.executor.distributed import launcher  # torch.distributed is slow to import

    return launcher.launched_ranks(parallel)


def _open_tokenizer(given: Tokenizer | Source | Name, chat_template: str | None) -> Tokenizer:
    if not isinstance(given, Tokenizer):
        return Tokenizer(given, chat_template=chat_template)
    if chat_template is not None:
        given = copy.copy(given)
        given.template = ChatTemplate(given.source, chat_template)
    return given


def _check_backend(model: Decoder, options: EngineOptions) -> None:
    if model.supports_batching:
        return
    if options.speculate:
        model.require_native("speculate")
    if options.prefix_cache:
        model.require_native("prefix_cache")
    kind = model.module.config.model_type  # type: ignore[union-attr]
    logging.getLogger("litgen").warning(
        f"{kind} runs on the slower general path: through transformers, one request at a time."
    )


class LLM:
    """Load a checkpoint across devices, and generate from it. Any thread may call it, and calls share steps.

    Example:
        >>> with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", devices="cuda:0,cpu") as llm:
        ...     (answer,) = llm.chat([{"role": "user", "content": "What do llamas eat?"}])
        ...     print(answer.text)

    Args:
        checkpoint: A Hub id, a folder, a weights file in one, an adapter's folder, or a URL. In GGUF, it is a file or a
            variant such as "org/repo:Q4_K_M".
        devices: "auto" (every GPU, else the CPU), a count, a name, or several such as "cuda:0,cuda:1,cpu".
            The first also holds the embedding and the head.
        split: How many blocks each device gets. By default what fits and balances their work.
        max_memory: The most to take on each device, such as "24GiB,12GiB", or one size for all.
        quantize: "int8" or "int4" rounds the weights as they load.
        precision: "32-true", "bf16-true" or "16-true". By default the checkpoint's own.
        merge_adapter: A LoRA adapter to fold into the weights.
        model_config: A Hub id or folder whose config and tokenizer go with bare weights.
        key_file: The key that decrypts the weights.
        revision: A branch, tag or commit of a model on the Hub.
        processes: Run the stages in this many processes.
        tensor_parallel: Cut each stage's matrices over this many ranks.
        adapters: LoRA adapters by name, for requests to choose from.
        tokenizer: A Hub id or folder to take the tokenizer from, in place of the checkpoint.
        chat_template: A Jinja chat template, or a file that holds one, in place of the checkpoint's.
        max_seq_length: The most tokens in a prompt and its completion. By default the longest context that fits.
        max_batch_size: The most sequences that run at once. The rest wait.
        prefix_cache: Reuse the work done on earlier prompts that begin the same way. On by default.
        speculate: Guess tokens from repeats in the text, and check several in one step. On by default.

    Attributes:
        tokenizer: The `Tokenizer` in use.
        config: The model's `Config`.
        plan: Which blocks are on which device. Printing it gives one line.
        max_seq_length: The context that was asked for, or the longest that fits.
        max_batch_size: The most sequences that run at once.
    """

    tokenizer: Tokenizer
    config: Config
    plan: Plan
    max_seq_length: int
    max_batch_size: int
    _engine: Engine
    _inputs: InputProcessor
    _resolved: ResolvedModel | None  # None once it is closed

    def __init__(
        self,
        checkpoint: Name | Source,
        *,
        devices: int | str | torch.device | Sequence[int | str | torch.device] = "auto",
        split: Sequence[int] | None = None,
        max_memory: int | str | Sequence[int | str] | None = None,
        quantize: str | None = None,
        precision: str | None = None,
        merge_adapter: Name | None = None,
        model_config: Name | None = None,
        key_file: Name | None = None,
        revision: str | None = None,
        processes: int = 1,
        tensor_parallel: int = 1,
        adapters: Mapping[str, Name] | None = None,
        tokenizer: Tokenizer | Name | None = None,
        chat_template: str | None = None,
        max_seq_length: int | None = None,
        max_batch_size: int = 64,
        prefix_cache: bool | None = None,
        speculate: bool | None = None,
        **unknown: Never,  # so that a misspelling gets a suggestion
    ) -> None:
        options = {
            "devices": devices,
            "split": split,
            "max_memory": max_memory,
            "quantize": quantize,
            "precision": precision,
            "merge_adapter": merge_adapter,
            "model_config": model_config,
            "key_file": key_file,
            "revision": revision,
            "processes": processes,
            "tensor_parallel": tensor_parallel,
            "adapters": adapters,
            "tokenizer": tokenizer,
            "chat_template": chat_template,
            "max_seq_length": max_seq_length,
            "max_batch_size": max_batch_size,
            "prefix_cache": prefix_cache,
            "speculate": speculate,
        }
        self._open_checkpoint(checkpoint, LLMOptions.from_dict({**options, **unknown}), None)

    @classmethod
    def from_options(cls, checkpoint: Name | Source, options: LLMOptions, tokenizer: Tokenizer | None = None) -> Self:
        """Open a checkpoint with options that are already grouped, and maybe the tokenizer that they describe."""
        llm = cls.__new__(cls)
        llm._open_checkpoint(checkpoint, options, tokenizer)
        return llm

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        tokenizer: Tokenizer | Name,
        *,
        chat_template: str | None = None,
        adapters: Mapping[str, Name] | None = None,
        max_seq_length: int | None = None,
        max_batch_size: int = 64,
        prefix_cache: bool | None = None,
        speculate: bool | None = None,
        **unknown: Never,
    ) -> Self:
        """Generate with a model that has its weights, where they are. The options are those of `LLM`.

        Args:
            model: A `GPT` or a causal language model of transformers', bare or set up by Fabric.
            tokenizer: A `Tokenizer`, or the checkpoint to take one from.
        """
        check_names(list(unknown), names_of(AdapterOptions, ContextOptions, EngineOptions))
        options = LLMOptions(
            adapters=AdapterOptions(adapters=adapters),
            context=ContextOptions(max_seq_length=max_seq_length, max_batch_size=max_batch_size),
            engine=EngineOptions(prefix_cache=prefix_cache, speculate=speculate),
        )
        decoder = unwrap(model)
        if is_on_meta(decoder):
            raise LitgenError("The model is on the meta device. Give it weights with sequential(..., checkpoint=...).")
        llm = cls.__new__(cls)
        llm._open(ResolvedModel(decoder, None, options), _open_tokenizer(tokenizer, chat_template), in_place=True)
        return llm

    @property
    def model(self) -> nn.Module:
        """The `GPT`; or, on the general path, transformers' model."""
        self._check_open()
        return self._engine.executor.model.module

    @property
    def adapters(self) -> list[str]:
        """The names that requests may ask for."""
        return list(self._engine.loras.ids)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continue one prompt or several, with no chat template.

        Args:
            prompts: A string or a list of token ids, or a list of those.
            params: One `SamplingParams`, or one for each prompt.

        Returns:
            `num_samples` completions for each prompt, in order, in one flat list.
        """
        given = to_list(prompts)
        is_one = not isinstance(given, Sequence) or isinstance(given, str) or is_token_list(given)
        inputs = [given] if is_one else given
        if is_conversation(inputs) or any(map(is_conversation, inputs)):
            raise LitgenError("generate() takes strings or token ids. For messages, use chat().")
        return self._complete(inputs, params)

    def chat(self, messages: Conversation | Sequence[Conversation], params: Params = None) -> list[Completion]:
        """Answer one conversation or several, through the chat template.

        Args:
            messages: A list such as `[{"role": "user", "content": "Hello"}]`, or a list of those.
            params: One `SamplingParams`, or one for each conversation.

        Returns:
            `num_samples` completions for each conversation, in order, in one flat list.
        """
        inputs = [messages] if is_conversation(messages) else messages
        if not isinstance(inputs, list | tuple) or not all(map(is_conversation, inputs)):
            raise LitgenError('chat() takes a list of messages such as {"role": "user", "content": "Hello"}.')
        return self._complete(cast(Sequence[Conversation], inputs), params)

    def stream(self, prompt: Prompt | Conversation, params: SamplingParams | None = None) -> Iterator[str]:
        """Yield the text of one completion as it is generated. Closing or dropping the iterator stops the work."""
        requests = self._make_requests([prompt], params)
        if len(requests) > 1:
            raise LitgenError("stream() gives one sample. For more, use generate() or chat().")

        def pieces() -> Iterator[str]:
            with self._running(requests) as (generation,):
                yield from generation

        return pieces()

    def start(self, prompt: Prompt | Conversation, params: SamplingParams | None = None) -> list[Generation]:
        """Queue a prompt or a conversation and return at once, with a handle for each sample."""
        return self._submit(self._make_requests([prompt], params))

    def start_all(
        self, prompts: Sequence[Prompt], params: Params, *, grammar: str | None = None, starts_answer: bool = False
    ) -> list[Generation]:
        """Queue all the prompts or none, and return a handle for each sample.

        Args:
            prompts: Strings or lists of token ids.
            params: One `SamplingParams`, or one for each prompt.
            grammar: What the answers must follow, in llguidance's dialect of Lark.
            starts_answer: The prompts open an assistant's turn, so the text gets no dummy space.
        """
        return self._submit(self._make_requests(prompts, params, grammar=grammar, starts_answer=starts_answer))

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        """Run steps for all queued requests on this thread, until `is_ready`, which is asked between them."""
        self._engine.run_until(is_ready)
        self._engine.cancel([])  # takes back the pages of any that were cancelled during the last step

    def encode_chat(self, messages: Conversation, **variables: object) -> list[int]:
        """Return the prompt that `chat` would make. `variables`, such as `tools`, go to the template."""
        return self._inputs.encode_chat(messages, variables)

    @property
    def grammars(self) -> Grammars:
        """Compiles grammars for this model's vocabulary."""
        return self._inputs.grammars

    def add_adapter(self, name: str, checkpoint: Name) -> None:
        """Load a PEFT adapter, also while requests run. If that fails, nothing changes."""
        self._engine.loras.check_name_is_free(name)
        resolved = self._check_open()
        adapter = read_adapter(resolved.model, resolved.source, checkpoint)
        warn_if_text_differs(name, adapter, self.tokenizer)
        self._engine.add_loras({name: adapter})

    def remove_adapter(self, name: str) -> None:
        """Unload an adapter. Requests that already have it finish with it."""
        self._engine.remove_lora(name)

    def save(
        self,
        output: Name,
        *,
        format: str | None = None,
        max_shard_size: int | str | None = None,
        output_key_file: Name | None = None,
        overwrite: bool = False,
        **unknown: Never,
    ) -> None:
        """Write the model as it is loaded, with its tokenizer.

        Args:
            output: A folder, or an s3:// prefix.
            format: "safetensors" or "tensorizer". By default the first, unless there is a key.
            max_shard_size: The largest safetensors file. By default 2GB.
            output_key_file: Encrypt with the 32-byte key in this file, which is created if it does not exist.
            overwrite: Replace a checkpoint that litgen saved there.
        """
        from litgen.generate import saving  # most runs never save

        check_names(list(unknown), names_of(SaveOptions))
        settings = SaveOptions(
            format=format, max_shard_size=max_shard_size, output_key_file=output_key_file, overwrite=overwrite
        )
        resolved = self._check_open()
        if resolved.options.parallel.ranks > 1 and resolved.source is not None:  # read each rank's part again
            saving.save_checkpoint(resolved.source, self.tokenizer, resolved.options, output, settings)
        else:
            saving.save_model(unwrap(self.model), resolved.source, self.tokenizer, output, settings)

    def stats(self) -> EngineStats:
        """Report the running requests, the cache's use, accepted drafts and each stage's busy time."""
        return self._engine.stats()

    def peak_memory(self) -> dict[str, int]:
        """Report the most bytes that this process has held on each of its devices."""
        return peak_memory([self.plan.root, *self.plan.block_devices])

    def check_health(self) -> None:
        """Raise a `LitgenError` if a worker process has failed."""
        self._engine.executor.check_health()

    def close(self) -> None:
        """Free the cache, and the weights unless something else refers to the model. `with` calls this."""
        self._engine.close()
        self._resolved = None
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_checkpoint(self, checkpoint: Name | Source, options: LLMOptions, tokenizer: Tokenizer | None) -> None:
        if options.parallel.ranks > 1:
            from litgen.executor.distributed.launcher import run_worker_if_not_rank0

            run_worker_if_not_rank0(options.parallel)
        source = as_source(checkpoint, options.load)
        model = build_model(source)
        tokenizer = tokenizer or _open_tokenizer(options.text.tokenizer or source, options.text.chat_template)
        self._open(ResolvedModel(model, source, options), tokenizer)

    def _open(self, resolved: ResolvedModel, tokenizer: Tokenizer, *, in_place: bool = False) -> None:
        """Start the engine, after loading the model unless it stays `in_place`."""
        _check_backend(resolved.model, resolved.options.engine)
        for name, adapter in resolved.adapters.items():
            warn_if_text_differs(name, adapter, tokenizer)
        open_executor = adopt_model if in_place else load_executor
        executor = open_executor(resolved, Sampler(tokenizer.vocab_size))
        model = executor.model
        self.tokenizer = tokenizer
        self.config = model.config
        self.plan = executor.plan
        self.max_seq_length = self.plan.max_seq_length
        self.max_batch_size = self.plan.max_batch_size
        self._resolved = resolved
        self._engine = Engine(executor, SchedulerConfig.from_plan(self.plan, model, resolved.options.engine))
        try:
            source = resolved.source or tokenizer.source
            self._inputs = InputProcessor(tokenizer, source, self.config.padded_vocab_size, self.max_seq_length)
            if resolved.adapters:
                self._engine.add_loras(resolved.adapters)
        except BaseException:
            self.close()
            raise
        resolved.release_adapters()

    def _check_open(self) -> ResolvedModel:
        if self._resolved is None:
            raise LitgenError("This LLM is closed.")
        return self._resolved

    def _make_requests(
        self,
        inputs: Sequence[Prompt | Conversation],
        params: Params,
        *,
        grammar: str | None = None,
        starts_answer: bool = False,
    ) -> list[Request]:
        self._check_open()
        each = list(params) if isinstance(params, list | tuple) else [cast(SamplingParams | None, params)] * len(inputs)
        if len(each) != len(inputs):
            raise LitgenError(f"There are {len(inputs)} inputs but {len(each)} SamplingParams. Give one, or one each.")
        requests = []
        for index, (prompt, own) in enumerate(zip(inputs, each, strict=True)):
            try:
                requests += self._inputs.make_requests(
                    prompt, own, self._engine.loras, grammar=grammar, starts_answer=starts_answer
                )
            except LitgenError as error:
                raise LitgenError(f"Input {index}: {error}" if len(inputs) > 1 else str(error)) from None
        return requests

    def _submit(self, requests: list[Request]) -> list[Generation]:
        generations = [Generation(self._engine, request) for request in requests]
        self._engine.submit(requests)
        return generations

    @contextmanager
    def _running(self, requests: list[Request]) -> Iterator[list[Generation]]:
        try:
            yield self._submit(requests)
        finally:
            self._engine.cancel(request for request in requests if not request.done)

    def _complete(self, inputs: Sequence[Prompt | Conversation], params: Params) -> list[Completion]:
        with self._running(self._make_requests(inputs, params)) as generations:
            return [generation.result() for generation in generations]
