"""A grammar that is slow to compile holds up no other request."""

import threading
from concurrent.futures import ThreadPoolExecutor

from starlette.testclient import TestClient

from litgen import LLM
from litgen.serve.app import build_app
from litgen.serve.async_engine import AsyncEngine
from litgen.text import grammar

NUM_SLOW = 34  # more than asyncio's own pool ever has threads


def test_other_requests_finish_while_slow_grammars_compile(checkpoint, monkeypatch):
    found_slow = threading.Semaphore(0)
    may_finish = threading.Event()

    def compiles_within(text, cpu_seconds):
        if "slow" not in text:
            return True
        if cpu_seconds == grammar._QUICK_SECONDS:
            found_slow.release()
            return False
        return may_finish.wait()

    def complete(constant):
        body = {"prompt": "a", "max_tokens": 1}
        if constant:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": {"const": constant}}}
        return client.post("/v1/completions", json=body).status_code

    monkeypatch.setattr(grammar, "_compiles_within", compiles_within)
    engine = AsyncEngine(lambda: LLM(checkpoint()), may_finish.set)
    engine.start()
    while not engine.is_healthy():
        assert not may_finish.wait(0.02), engine.load_error
    app = build_app(engine, served_name="tiny", max_queue=100)
    with TestClient(app) as client, ThreadPoolExecutor(NUM_SLOW + 1) as pool:
        try:
            slow = [pool.submit(complete, f"slow {index}") for index in range(NUM_SLOW)]
            assert all(found_slow.acquire(timeout=60) for _ in slow)
            assert pool.submit(complete, None).result(60) == 200
            assert pool.submit(complete, "quick").result(60) == 200
            assert not any(future.done() for future in slow)
        finally:
            may_finish.set()
        assert [future.result() for future in slow] == [200] * NUM_SLOW
    engine.stop()
