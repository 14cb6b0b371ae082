import os
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import openai


@contextmanager
def serving(checkpoint, *flags, **environment):
    """A real server, on loopback."""
    command = [sys.executable, "-m", "litgen", "serve", str(checkpoint), "--port=0", "--devices=cpu", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]

            def fetch(path, data=None, **headers):
                try:
                    with build_opener(ProxyHandler({})).open(
                        Request(url.removesuffix("/v1") + path, data, headers)
                    ) as reply:
                        return reply.status, reply.read().decode()
                except HTTPError as error:
                    return error.code, error.read().decode()

            def metric(name):
                lines = fetch("/metrics")[1].splitlines()
                return next(float(line.split()[-1]) for line in lines if line.startswith(f"litgen_{name}"))

            while (status := fetch("/health")[0]) != 200:
                assert status == 503
                time.sleep(0.05)
            client = openai.OpenAI(base_url=url, api_key=environment.get("LITGEN_API_KEY", "none"), max_retries=0)
            yield SimpleNamespace(client=client, fetch=fetch, metric=metric, process=process)
        finally:
            process.terminate()
