"""Serve the OpenAI API: completions, chat completions and models, with /health and /metrics.

Set LITGEN_API_KEY to require a key. SIGTERM lets running requests finish.
"""

import os
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from litgen.cli.common import open_llm, open_text, say
from litgen.errors import LitgenError, needs_extra
from litgen.options import LLM_OPTIONS
from litgen.source.remote import is_url
from litgen.validation import check_number


@dataclass(frozen=True)
class ServeOptions:
    """The server.

    Args:
        host: The address to listen on. Any but loopback needs LITGEN_API_KEY, or allow_without_key.
        port: 0 takes a free one.
        served_model_name: The model's name in requests. By default the Hub id, else the path's last component.
        allow_without_key: Let anyone who can reach the address use the model.
        max_queue: How many sequences may wait for the batch before requests get a 429.
        shutdown_seconds: How long running requests may take to finish after SIGTERM.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | None = None
    allow_without_key: bool = False
    max_queue: int = 256
    shutdown_seconds: int = 30

    def __post_init__(self) -> None:
        check_number(self, "port", int, 0, 65535)
        check_number(self, "max_queue", int, 0)
        check_number(self, "shutdown_seconds", int, 0)


OPTIONS = (ServeOptions, *LLM_OPTIONS)
DEFAULTS: dict[str, Any] = {}


def run(values: dict[str, Any]) -> None:
    with needs_extra("serve", "Serving"):
        from litgen.serve.guards import is_loopback
        from litgen.serve.server import Server
    host, key = values["host"], os.environ.get("LITGEN_API_KEY") or None
    if not (is_loopback(host) or key or values["allow_without_key"]):
        raise LitgenError(f"Others could reach {host}. Set LITGEN_API_KEY, or pass --allow_without_key.")
    source, tokenizer = open_text(values)
    last = PurePosixPath(source.name if is_url(source.name) else str(source.address[0])).name
    name = values["served_model_name"] or (source.name if source.on_hub else last)
    if name in (values["adapters"] or ()):
        raise LitgenError(f"The model and an adapter are both named {name}. Set served_model_name.")
    if tokenizer.template.text:
        tokenizer.template.check()
    limits = values["max_queue"], key, values["shutdown_seconds"]
    server = Server(lambda: open_llm(values, source, tokenizer), name, host, values["port"], *limits)
    say(f"Serving {name}, once it has loaded, at {server.url}")
    server.load_and_serve()
