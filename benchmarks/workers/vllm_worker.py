"""vLLM's CPU back end, with its engine in this process."""

import os
from itertools import count

from protocol import SteppedEngine, serve


class Vllm(SteppedEngine):
    def __init__(self, model: str, threads: int, context: int) -> None:
        # By default it keeps a core for its front end. It reads these on import.
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        os.environ["OMP_NUM_THREADS"] = str(threads)
        os.environ["VLLM_CPU_KVCACHE_SPACE"] = "1"  # GiB
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        self.llm = vllm.LLM(
            model,
            dtype="bfloat16",
            max_model_len=context,
            max_num_seqs=16,
            enforce_eager=True,
            enable_prefix_caching=False,
        )
        self.request_ids = count()

    def submit(self, prompts: list[list[int]], new_tokens: int) -> None:
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        self.counts = {}
        for prompt in prompts:
            request_id = str(next(self.request_ids))
            self.llm.llm_engine.add_request(request_id, {"prompt_token_ids": prompt}, params)
            self.counts[request_id] = 0

    def step(self) -> list[int]:
        assert self.llm.llm_engine.has_unfinished_requests()
        for output in self.llm.llm_engine.step():
            self.counts[output.request_id] = len(output.outputs[0].token_ids)
        return list(self.counts.values())


if __name__ == "__main__":  # vLLM may spawn processes, which import this file
    serve(Vllm)
