"""What makes two runs the same job: all that decides the output, except the length of the context."""

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from litgen.generate.batch.model_files import ModelFiles
from litgen.options import SamplingParams, names_of
from litgen.source import Source

if TYPE_CHECKING:
    from litgen.text.tokenizer import Tokenizer

_OPTIONS = (*names_of(SamplingParams), "shard", "prompt_style", "sys_prompt", "precision", "quantize")


def job_identity(
    values: Mapping[str, Any], input_digest: str, source: Source, tokenizer: "Tokenizer", files: ModelFiles
) -> dict[str, object]:
    """Describe a job. An option that is unset is left out, so that adding one does not orphan old jobs."""
    identity: dict[str, object] = {
        "input": input_digest,
        "checkpoint": files.digests(source, [*source.weight_files(), *source.text_files()]),
        "tokenizer": {},
        "chat_template": tokenizer.template.text,
    }
    if tokenizer.source is not source:
        identity["tokenizer"] = files.digests(tokenizer.source, tokenizer.source.text_files())
    if source.manifest is not None:  # a saved checkpoint keeps its config there
        config = json.dumps(source.manifest["config"], sort_keys=True)
        identity["saved_config"] = hashlib.sha256(config.encode()).hexdigest()
    if source.adapter is not None:
        identity["merge_adapter"] = files.adapter_digests(source.adapter)
    if values["adapters"]:
        identity["adapters"] = {name: files.adapter_digests(Source(path)) for name, path in values["adapters"].items()}
    return identity | {name: values[name] for name in _OPTIONS if values[name] is not None}
