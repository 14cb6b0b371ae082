"""The server's options. This module imports none of the server's libraries, so that `litgen serve -h` needs none."""

from dataclasses import dataclass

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
