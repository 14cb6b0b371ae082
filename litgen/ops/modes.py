"""Notice a user's `TorchFunctionMode` or `TorchDispatchMode`. It sees only PyTorch's operations, not our kernels."""

from collections.abc import Iterable

from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from litgen.ops import guard


def _is_the_users(mode: object) -> bool:
    return not isinstance(mode, DeviceContext) and type(mode).__module__ != guard.__name__


def runs_under_a_mode(tensors: Iterable[Tensor]) -> bool:
    """Tell whether this thread is inside a mode that expects to see the work on these tensors."""
    if any(map(_is_the_users, _get_current_function_mode_stack())):
        return True
    if not any(map(_is_the_users, _get_current_dispatch_mode_stack())):
        return False
    # A device from outside PyTorch may itself be made of a dispatch mode.
    return all(tensor.is_cpu or tensor.is_cuda for tensor in tensors)
