"""Fork in each state that a parent can be in. Run as a script, so that the tests' own process is never forked."""

import os
import signal
import sys
import threading
import traceback
from dataclasses import replace
from unittest import mock

import pytest
import torch

from litgen import LLM, LitgenError, SamplingParams
from litgen.engine.engine import Engine
from litgen.ops.forking import kernel_setup_lock

PARAMS = SamplingParams(temperature=0, max_new_tokens=3, logprobs=1, prompt_logprobs=1, repetition_penalty=1.2)
PROMPT = "hay " * 20


def in_child(work):
    """Fail unless the work returns in a forked child."""
    child = os.fork()
    if child == 0:
        signal.alarm(120)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def answer(llm):
    torch.ones(1 << 20).exp()  # large enough for PyTorch to use its threads
    prompts = [PROMPT, PROMPT]
    completions = llm.generate(prompts, [PARAMS, replace(PARAMS, json_schema={"type": "boolean"})])
    return [completion.token_ids for completion in completions]


def fork_in_mid_step(llm, check):
    stepping = threading.Event()
    forked = threading.Event()
    step = Engine.step

    def paused_step(*arguments):
        step(*arguments)
        if threading.current_thread() is thread:
            stepping.set()
            forked.wait()

    def child():
        check()
        with pytest.raises(LitgenError, match="forked in the middle"):
            generation.result()

    (generation,) = llm.start(PROMPT, replace(PARAMS, max_new_tokens=20, ignore_eos=True))
    thread = threading.Thread(target=generation.result, daemon=True)
    with mock.patch.object(Engine, "step", paused_step):
        thread.start()
        stepping.wait()
        in_child(child)
        forked.set()
        thread.join()
    assert len(generation.result().token_ids) == 20


def fork_while_compiling():
    compiling = threading.Event()

    def compile_slowly():
        with kernel_setup_lock:
            compiling.set()
            threading.Event().wait(0.1)

    threading.Thread(target=compile_slowly).start()
    compiling.wait()
    in_child(kernel_setup_lock.acquire)


def check_refusal(llm, reason):
    def child():
        with pytest.raises(LitgenError, match=f"forked process: {reason}"):
            llm.generate(PROMPT, PARAMS)
        llm.close()

    in_child(child)


def main(checkpoint):
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.ones(1 << 20).exp()
    llm = LLM(checkpoint, devices="cpu,cpu")
    in_child(lambda: answer(llm))
    expected = answer(llm)

    def check():
        assert answer(llm) == expected

    in_child(check)
    in_child(lambda: in_child(check))
    fork_in_mid_step(llm, check)
    fork_while_compiling()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: answer(llm), multiprocessing_context="fork", timeout=120
    )
    assert list(loader) == [expected]

    with mock.patch.object(type(llm.plan), "root", torch.device("cuda:0")):
        check_refusal(llm, "cuda:0")
    model = llm.model
    llm.close()
    ids = torch.arange(40)[None]
    logits = model(ids)
    in_child(lambda: torch.testing.assert_close(model(ids), logits))

    with LLM(checkpoint, devices="cpu,cpu", processes=2) as llm:
        check_refusal(llm, "its worker processes")
        assert answer(llm) == expected


if __name__ == "__main__":
    main(sys.argv[1])
