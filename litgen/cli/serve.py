"""Serve the OpenAI API: completions, chat completions and models, with /health and /metrics.

Set LITGEN_API_KEY to require a key. SIGTERM lets running requests finish.
"""

import os
from pathlib import PurePosixPath

from litgen.cli.common import log, open_llm, open_text
from litgen.errors import LitgenError, needs_extra
from litgen.options import LLMOptions
from litgen.serve.options import ServeOptions
from litgen.source import Source
from litgen.source.remote import is_url


def run(checkpoint: str, *, options: ServeOptions, llm_options: LLMOptions) -> None:
    with needs_extra("serve", "Serving"):
        from litgen.serve.auth import is_loopback
        from litgen.serve.server import Server

    api_key = os.environ.get("LITGEN_API_KEY") or None
    if not (is_loopback(options.host) or api_key or options.allow_without_key):
        raise LitgenError(f"Others could reach {options.host}. Set LITGEN_API_KEY, or pass --allow_without_key.")

    source, tokenizer = open_text(checkpoint, llm_options)
    name = options.served_model_name or _default_name(source)
    if name in (llm_options.adapters.adapters or ()):
        raise LitgenError(f"The model and an adapter are both named {name}. Set served_model_name.")
    if tokenizer.template.text:
        tokenizer.template.check()

    server = Server(lambda: open_llm(source, tokenizer, llm_options), options, served_name=name, api_key=api_key)
    log(f"Serving {name}, once it has loaded, at {server.url}")
    server.load_and_serve()


def _default_name(source: Source) -> str:
    """Return the Hub id, or else the last component of the URL or path."""
    if source.on_hub:
        return source.name
    if is_url(source.name):
        return PurePosixPath(source.name).name
    return PurePosixPath(source.location).name
