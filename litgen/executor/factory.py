"""Choose the executor for a model, loading the model on the way."""

from litgen.executor.base import Executor
from litgen.executor.local import LocalExecutor
from litgen.executor.sampler import Sampler
from litgen.executor.transformers import TransformersExecutor
from litgen.loader.load import load_model, make_advisor
from litgen.loader.resolve import ResolvedModel
from litgen.loader.threads import limit_threads
from litgen.model.decoder import Decoder
from litgen.model.transformers_model import TransformersModel
from litgen.planner.plan import Plan
from litgen.planner.topology import current_topology, local_topology


def load_executor(resolved: ResolvedModel, sampler: Sampler) -> Executor:
    """Plan and load a model, in this process or over several."""
    limit_threads()
    if resolved.options.parallel.ranks > 1:
        from litgen.executor.distributed.executor import DistributedExecutor  # torch.distributed is slow to import
        from litgen.executor.distributed.launcher import choose_launcher

        return DistributedExecutor(resolved, sampler, choose_launcher(resolved.options.parallel))
    plan = load_model(resolved, local_topology(resolved.model, resolved.options.load))
    return _in_process(resolved.model, plan, sampler)


def adopt_model(resolved: ResolvedModel, sampler: Sampler) -> Executor:
    """Plan a cache for a model whose weights stay where they are."""
    limit_threads()
    model = resolved.model
    model.max_seq_length = model.max_seq_length  # drops its cache, and builds tables that assigned weights lack
    plan = make_advisor(resolved, current_topology(model), model.max_seq_length).require_fit()
    return _in_process(model, plan, sampler)


def _in_process(model: Decoder, plan: Plan, sampler: Sampler) -> Executor:
    model.module.eval()
    if isinstance(model, TransformersModel):
        return TransformersExecutor(model, plan, sampler)
    return LocalExecutor(model.require_native("batching"), plan, sampler)
