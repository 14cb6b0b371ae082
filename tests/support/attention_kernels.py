"""Run a whole step through the attention kernel: as decoding with so many splits, or as prompts if that is 0."""

from litgen.ops.cuda.latent import LatentAttention
from litgen.ops.cuda.paged import PagedAttention
from litgen.ops.runs import split_runs


def _run(step, num_splits):
    step.write()
    if num_splits:
        step.attend_all(num_splits)
    else:
        decodes, prompts = split_runs(step.batch)
        step.attend_prompts(decodes + prompts)
    return step.result()


def paged_attention(num_splits, sinks=None):
    return lambda *arguments: _run(PagedAttention(*arguments, sinks), num_splits)


def latent_attention(num_splits):
    return lambda inputs, up, *others: _run(LatentAttention(inputs, up.weight, *others), num_splits)
