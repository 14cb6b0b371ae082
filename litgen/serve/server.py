"""Listen on a socket while the model loads, and shut down gracefully."""

import asyncio
import signal
import socket
from collections.abc import Callable

import uvicorn

from litgen.generate.llm import LLM
from litgen.serve.app import build_app
from litgen.serve.async_engine import AsyncEngine
from litgen.serve.auth import AuthMiddleware, is_loopback
from litgen.serve.errors import ApiError
from litgen.serve.options import ServeOptions

_FLUSH_SECONDS = 5  # after the deadline, for the last step to end and its errors to be sent


class Server(uvicorn.Server):
    """An HTTP server for one model. It binds its port at once, so that a port in use is found before a long load."""

    def __init__(
        self, open_llm: Callable[[], LLM], options: ServeOptions, *, served_name: str, api_key: str | None
    ) -> None:
        self._socket = _listen(options.host, options.port)
        self._options = options
        self._engine = AsyncEngine(open_llm, on_load_failure=self._request_exit)
        app = build_app(self._engine, served_name=served_name, max_queue=options.max_queue)
        config = uvicorn.Config(
            AuthMiddleware(app, api_key=api_key, is_local=is_loopback(options.host)),
            log_level="warning",
            ws="none",
            timeout_graceful_shutdown=options.shutdown_seconds + _FLUSH_SECONDS,
        )
        super().__init__(config)

    @property
    def url(self) -> str:
        """The base URL to give to clients."""
        host = self._options.host
        if self._socket.family == socket.AF_INET6:
            host = f"[{host}]"
        port = self._socket.getsockname()[1]
        return f"http://{host}:{port}/v1"

    def load_and_serve(self) -> None:
        """Serve until a signal comes. If the model cannot be loaded, raise that error."""
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has shut down
        self._engine.start()
        try:
            self.run([self._socket])
        finally:
            self._engine.stop()
        if self._engine.load_error is not None:
            raise self._engine.load_error

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let running requests finish, and fail those that outlast the deadline. uvicorn calls this."""
        failure = ApiError("The server is shutting down.", status=503)
        asyncio.get_running_loop().call_later(self._options.shutdown_seconds, self._engine.fail_all, failure)
        await super().shutdown(sockets)

    def _request_exit(self) -> None:
        self.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
