"""Devices "sim:0", "sim:1" and so on. Their values live on the host, and mixing two of them raises as CUDA does."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
aten = torch.ops.aten
CPU = torch.device("cpu")


class Remote(torch.Tensor):
    """Claims to be on a simulated device, and keeps its `values` on the host."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=device, **layout)
        self.values = values
        return self

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.values}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return Simulation().__torch_dispatch__(op, types, args, kwargs)


def _blank(size, stride, dtype=None, device=None, **_):
    return Remote(torch.empty_strided(size, stride, dtype=dtype), device)


def _fill(source, target, *_):
    target.values.copy_(source)
    return target


# `torch.tensor(data, device=...)` goes past dispatch modes, straight to the device's own kernels.
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("empty_strided", _blank, "PrivateUse1")
_kernels.impl("_copy_from", _fill, "PrivateUse1")


class Simulation(TorchDispatchMode):
    """Needed to create tensors on simulated devices."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op.overloadpacket is aten._has_compatible_shallow_copy_type:
            return False
        if op.overloadpacket is aten.to:
            with self:
                return op.decompose(*args, **kwargs)
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remotes = [tensor for tensor in tensors if isinstance(tensor, Remote)]
        home = kwargs.get("device") or (remotes[0].device if remotes else CPU)
        if not remotes and home.type != "sim":
            return op(*args, **kwargs)
        if op is aten.copy_.default:
            home = args[0].device
        elif len(places := {str(t.device) for t in tensors if isinstance(t, Remote) or t.dim()}) > 1:
            raise RuntimeError(f"Expected all tensors of {op} to be on one device, but found {sorted(places)}")
        if "device" in kwargs:
            kwargs["device"] = CPU
        args, kwargs = pytree.tree_map_only(Remote, lambda tensor: tensor.values, (args, kwargs))
        result = op(*args, **kwargs)
        if home.type != "sim":
            return result
        changed_in_place = {id(tensor.values): tensor for tensor in remotes}

        def wrap(values):
            return changed_in_place[id(values)] if id(values) in changed_in_place else Remote(values, home)

        return pytree.tree_map_only(torch.Tensor, wrap, result)
