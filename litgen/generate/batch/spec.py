"""What a job is, and what makes two runs the same job: all that decides the output, but the length of the context."""

import hashlib
import json
from dataclasses import asdict, dataclass

from litgen.generate.batch.model_files import ModelFiles
from litgen.generate.batch.options import BatchOptions
from litgen.generate.batch.rows import InputFile
from litgen.options import LLMOptions
from litgen.source import Source
from litgen.text.tokenizer import Tokenizer
from litgen.validation import JsonObject, without_nulls


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """The model and the options with which a job's rows are answered."""

    options: BatchOptions
    llm_options: LLMOptions
    source: Source
    tokenizer: Tokenizer
    files: ModelFiles  # which has watched the files of those two since before they were read
    is_chat: bool  # text prompts go through the chat template

    def identity(self, rows: InputFile) -> JsonObject:
        """Describe the job by digests and options. One that is unset is left out, so a new one orphans no old job."""
        options = asdict(rows.params) | {
            "shard": self.options.shard,
            "prompt_style": self.options.prompt_style,
            "sys_prompt": self.options.sys_prompt,
            "precision": self.llm_options.load.precision,
            "quantize": self.llm_options.load.quantize,
        }
        return {"input": rows.digest} | self._model_identity() | without_nulls(options)

    def _model_identity(self) -> JsonObject:
        source = self.source
        text_source = self.tokenizer.source
        identity: JsonObject = {
            "checkpoint": self.files.digests(source, [*source.weight_files(), *source.text_files()]),
            "tokenizer": {},
            "chat_template": self.tokenizer.template.text,
        }
        if text_source is not source:
            identity["tokenizer"] = self.files.digests(text_source, text_source.text_files())
        if source.manifest is not None:  # a saved checkpoint keeps its config there
            config = json.dumps(source.manifest["config"], sort_keys=True)
            identity["saved_config"] = hashlib.sha256(config.encode()).hexdigest()
        if source.adapter is not None:
            identity["merge_adapter"] = self.files.adapter_digests(source.adapter)
        adapters = self.llm_options.adapters.adapters
        if adapters:
            identity["adapters"] = {name: self.files.adapter_digests(Source(path)) for name, path in adapters.items()}
        return identity
