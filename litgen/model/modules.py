"""The layers that hold weights: linear, embedding and norm. Each applies the step's LoRA adapters by itself."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.forward_context import forward_context
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed
from litgen.ops.transfer import transfer

_INIT_STD = 0.02


class LoRALayer(nn.Module):
    """A layer that adapters may change. The forward context says which adapter each row takes."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.merged: StackedLoRA | None = None  # for every row, where quantised weights would round it away
        self.adapters: StackedLoRA | None = None
        self.modules_to_save: nn.ModuleDict | None = None  # by LoRA id, copies of the layer with an adapter's weights

    def forward(self, x: Tensor) -> Tensor:
        out = self._forward_without_adapters(x)
        if not self.applies_adapters:
            return out
        lora_ids = _lora_ids_for(out)
        for lora_id, replacement in (self.modules_to_save or {}).items():
            assert isinstance(replacement, LoRALayer)
            out = ops.where_lora(out, replacement._forward_without_adapters(x), lora_ids, int(lora_id))
        if self.adapters is not None:
            out = ops.add_lora(out, x, self.adapters, lora_ids)
        return out

    @property
    def applies_adapters(self) -> bool:
        """Whether a request's adapter may change this layer in the current forward pass."""
        if forward_context.lora_ids is None:
            return False
        return self.adapters is not None or self.modules_to_save is not None

    def _forward_without_adapters(self, x: Tensor) -> Tensor:
        out = self._apply_weights(x)
        if self.merged is not None:
            out = ops.add_lora(out, x, self.merged, None)
        return out

    def _apply_weights(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def _lora_ids_for(rows: Tensor) -> Tensor:
    """Return the adapter of each row of a layer's input or output, on its device."""
    lora_ids = forward_context.lora_ids
    assert lora_ids is not None
    num_rows = rows.shape[:-1].numel()
    if len(lora_ids) == num_rows and lora_ids.device == rows.device:
        return lora_ids
    # Only an eager call crosses devices, or has a hook that passes rows of its own. It serves one request.
    return transfer(lora_ids[:1], rows.device).repeat(num_rows)


class Linear(LoRALayer, nn.Linear):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing on the meta device imports a second's worth of PyTorch
            super().reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        projection = _as_projection(self, x)
        if projection is None or projection.lora is None:
            return super().forward(x)
        return ops.fused_linear(x, projection)

    def _apply_weights(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Float32Linear(Linear):
    """A linear layer whose output is not rounded to 16 bits, on a device that computes in them."""

    def forward(self, x: Tensor) -> Tensor:
        return LoRALayer.forward(self, x)  # the kernel that fuses LoRA would round it

    def _apply_weights(self, x: Tensor) -> Tensor:
        if x.dtype.itemsize > 2 or self.bias is not None or isinstance(self.weight, Packed):
            return super()._apply_weights(x)
        return ops.float32_linear(x, self.weight)


def _as_projection(layer: nn.Module, x: Tensor) -> ops.Projection | None:
    """Describe all that a layer does to `x`, for a fused op. Return `None` if it must run as a module."""
    if not forward_context.fuse_layers or not isinstance(layer, Linear):
        return None
    return _projection_of(layer, x)


def _projection_of(layer: Linear, x: Tensor) -> ops.Projection | None:
    if not layer.applies_adapters:
        return ops.Projection(layer.weight, layer.bias, layer.merged)
    if layer.merged is not None or layer.modules_to_save is not None:
        return None
    return ops.Projection(layer.weight, layer.bias, layer.adapters, _lora_ids_for(x))


def absorbed(layer: nn.Module, x: Tensor) -> ops.Projection:
    """Describe a linear layer with no bias, for an op that never forms its output for `x`.

    If the layer has hooks or was replaced, it is called on an identity matrix, which gives the weight that it acts as.
    """
    if isinstance(layer, Linear) and (forward_context.fuse_layers or _is_plain_linear(layer)):
        projection = _projection_of(layer, x)
        if projection is not None:
            return projection
    return ops.Projection(layer(torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)).T)


def _is_plain_linear(layer: nn.Module) -> bool:
    """Tell whether calling a module would run `Linear.forward` and nothing else."""
    has_hooks = bool(layer._forward_hooks or layer._forward_pre_hooks)
    return type(layer) is Linear and not has_hooks and "forward" not in vars(layer)


def gated(gate: nn.Module, up: nn.Module, x: Tensor, activation: str) -> Tensor:
    """Return `activation(gate(x)) * up(x)`.

    The engine's stages do it in one op. An eager call runs both layers as modules, so that their hooks fire.
    """
    gate_projection = _as_projection(gate, x)
    up_projection = _as_projection(up, x)
    if gate_projection is None or up_projection is None:
        return ops.activate(gate(x), activation, up(x))
    return ops.fused_linear(x, up_projection, ops.Gate(gate_projection, activation))


class Embedding(LoRALayer, nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=_INIT_STD)

    def _apply_weights(self, x: Tensor) -> Tensor:
        return ops.embedding(self.weight, x)


class ParameterHolder(nn.Module):
    """Holds a `weight` that its parent passes to an op. It starts as `fill`, or else random."""

    def __init__(self, *shape: int, fill: float | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        if self.weight.is_meta:
            return
        if fill is None:
            nn.init.normal_(self.weight, std=_INIT_STD)
        else:
            nn.init.constant_(self.weight, fill)


class Float32Holder(ParameterHolder):
    """Holds a vector that stays float32 when the model is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Float32Holder":
        def without_casting(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(without_casting, recurse)


def weights_in_model_dtype(modules: Iterable[nn.Module]) -> list[Tensor]:
    """List the parameters whose dtype decides the backend."""
    holders = (child for module in modules for child in module.modules() if not isinstance(child, Float32Holder))
    return [weight for holder in holders for weight in holder.parameters(recurse=False)]


class Norm(LoRALayer, ParameterHolder):
    """Layer norm or RMS norm, as the config says. Its size and `eps` are by default the config's too."""

    def __init__(self, config: Config, size: int | None = None, eps: float | None = None) -> None:
        size = size or config.n_embd
        super().__init__(size, fill=1 - config.norm_offset)
        self.eps = eps or config.norm_eps
        self.centre = config.norm_class_name == "LayerNorm"
        self.offset = config.norm_offset
        self.bias = nn.Parameter(torch.zeros(size)) if self.centre else None

    # The engine takes the second of these two in place of the first, so they must do the same maths.
    def _apply_weights(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.eps, self.centre, self.offset)

    def _add_and_apply_weights(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return ops.add_norm(x, residual, self.weight, self.bias, self.eps, self.centre, self.offset)


def add_residual(x: Tensor, residual: Tensor | None) -> Tensor:
    """Return `x + residual`, or `x` if there is nothing to add."""
    if residual is None:
        return x
    return ops.add(residual, x)


def add_norm(norm: nn.Module | None, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `norm(x + residual)` and `x + residual`.

    The engine's stages do both in one kernel. An eager call runs the norm as a module, so that its hooks fire.
    """
    if forward_context.fuse_layers and residual is not None and isinstance(norm, Norm) and not norm.applies_adapters:
        return norm._add_and_apply_weights(x, residual)
    total = add_residual(x, residual)
    if norm is None:
        return total, total
    return norm(total), total
