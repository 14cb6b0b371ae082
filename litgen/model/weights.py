"""List a model's weights with what each is for, so that nothing else has to parse their names."""

from collections.abc import Mapping
from enum import Flag, auto

from torch import nn

from litgen.ops.packed import Packed, Weight

EMBEDDING = "transformer.wte.weight"
HEAD = "lm_head.weight"


class Role(Flag):
    """What a weight is for, as far as planning and quantising care. A module lists its children's in `weight_roles`."""

    OTHER = 0
    EMBEDDING = auto()
    HEAD = auto()
    POSITION_EMBEDDING = auto()
    LOOKUP_TABLE = auto()  # any other embedding, such as one for each layer or for n-grams
    ATTENTION_OUTPUT = auto()
    GATE_PROJECTION = auto()  # of a gated MLP
    EXPERT = auto()  # a stack of routed experts, of which a token reads only a few
    ROUTER = auto()
    RECURRENT_GATE = auto()  # a recurrent layer's convolution and its small projections
    OPAQUE = auto()  # code that is not ours reads it, and not as the matrix of a linear layer
    LATENT_UP = auto()  # expands a compressed cache to keys and values; it is also read transposed
    FLOAT32 = auto()  # rounding it would change a choice, so it is float32 whatever the model's dtype


def named_weights(module: nn.Module) -> dict[str, Weight]:
    """Return a module's parameters, with each packed matrix as one. A tied head is listed as well as its embedding."""
    weights: dict[str, Weight] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        path = name.rpartition(".")[0]
        owner = module.get_submodule(path)
        if isinstance(owner, Packed):
            weights[path] = owner
        else:
            weights[name] = parameter
    return weights


def base_weights(model: nn.Module, *, with_tied_head: bool = False) -> dict[str, Weight]:
    """Return a `GPT`'s weights without adapters' copies of them, and by default without a tied head."""
    weights = {name: weight for name, weight in named_weights(model).items() if ".modules_to_save." not in name}
    if not with_tied_head and weights[HEAD] is weights[EMBEDDING]:
        del weights[HEAD]
    return weights


def roles_of(model: nn.Module) -> dict[str, Role]:
    """Return the role of each weight that has one, by its name."""
    roles = {}
    for path, module in model.named_modules(remove_duplicate=False):
        declared: Mapping[str, Role] = getattr(module, "weight_roles", {})
        for child, role in declared.items():
            roles[f"{path}.{child}.weight".lstrip(".")] = role
    return roles


def get_weight(model: nn.Module, name: str) -> Weight:
    path, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(path), attribute)


def set_weight(model: nn.Module, name: str, weight: Weight) -> None:
    """Replace a weight, keeping whether it is trainable."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    old = getattr(owner, attribute)
    if isinstance(old, Packed) != isinstance(weight, Packed):
        delattr(owner, attribute)
    if not isinstance(weight, Packed):
        weight = nn.Parameter(weight, getattr(old, "requires_grad", True))
    setattr(owner, attribute, weight)
