"""Listen, and shut down."""

import asyncio
import signal
import socket
from collections.abc import Callable

import uvicorn

from litgen.generate.llm import LLM
from litgen.serve.app import build_app
from litgen.serve.driver import Driver
from litgen.serve.errors import ApiError
from litgen.serve.guards import is_loopback

_FLUSH_SECONDS = 5  # after the deadline, for the last step to end and its errors to be sent


class Server(uvicorn.Server):
    def __init__(
        self,
        open_llm: Callable[[], LLM],
        name: str,
        host: str,
        port: int,
        max_queue: int,
        key: str | None,
        deadline: int,
    ) -> None:
        self._listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._listener.getsockname()[1]}/v1"
        self._driver, self._deadline = Driver(open_llm, lambda: setattr(self, "should_exit", True)), deadline
        app, limit = build_app(self._driver, name, max_queue, key, is_loopback(host)), deadline + _FLUSH_SECONDS
        super().__init__(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=limit))

    def load_and_serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has shut down
        self._driver.start()
        try:
            self.run([self._listener])
        finally:
            self._driver.stop()
        if self._driver.load_error is not None:
            raise self._driver.load_error

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        failure = ApiError("The server is shutting down.", status=503)
        asyncio.get_running_loop().call_later(self._deadline, self._driver.fail_all, failure)
        await super().shutdown(sockets)
