"""Things that a patched layer may do to its activations or weights, by the words that their refusal must have."""

import numpy as np
import torch

UNREPEATABLE = {
    "aten.mul ": lambda x, weight: x * 0.5,
    "aten.add_": lambda x, weight: x.add_(1),
    "aten.zero_": lambda x, weight: weight.zero_(),
    "aten.clone": lambda x, weight: x.view(len(x), 2, -1).transpose(1, 2).reshape(len(x), -1),
    "aten._to_copy": lambda x, weight: x.to(torch.float64),
    "aten.rand": lambda x, weight: torch.rand(()),
    "Tensor.item": lambda x, weight: x[0, 0].item(),
    "Tensor.numpy": lambda x, weight: x.numpy(),
    "Tensor.tolist": lambda x, weight: x.tolist(),
    "Tensor.__array__": lambda x, weight: np.asarray(x),
    "Tensor.data_ptr": lambda x, weight: x.data_ptr(),
    "Tensor.__repr__": lambda x, weight: repr(x),
    "Python or NumPy values": lambda x, weight: torch.tensor([1.0]),
}
