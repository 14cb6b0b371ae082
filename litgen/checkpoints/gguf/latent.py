"""Latent attention's `kv_up`, from the two stacks into which llama.cpp divides it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.gguf.tensors import FLOAT_TYPES, PACKED_DTYPE, FloatsFile, GgufTensor
from litgen.errors import LitgenError


@dataclass(frozen=True, kw_only=True)
class LatentUp(GgufTensor):
    """Each head's rows for its key, then those for its value. Attention reads it unpacked."""

    keys: GgufTensor  # (heads, latent, key)
    values: GgufTensor  # (heads, value, latent)

    @classmethod
    def join(cls, keys: GgufTensor, values: GgufTensor) -> "LatentUp":
        if len(keys.info.shape) != 3 or keys.info.shape[:2] != values.info.shape[::2]:
            shapes = f"{keys.info.shape} and {values.info.shape}"
            raise LitgenError(f"{keys.name} and {values.name} in {keys.file.path} have shapes {shapes}, which differ.")
        num_heads, latent_size, key_size = keys.info.shape
        shape = (num_heads * (key_size + values.info.shape[1]), latent_size)
        return cls(keys.name, keys.info, keys.file, shape, keys=keys, values=values)

    def read_floats(self, which: slice) -> Tensor:
        num_heads, latent_size, _ = self.keys.info.shape
        value_size = self.values.info.shape[1]
        rows_per_head = self.shape[0] // num_heads
        start, stop, _ = which.indices(self.shape[0])
        first = start // rows_per_head
        end = (stop - 1) // rows_per_head + 1
        keys = self.keys.read_floats(slice(first * latent_size, end * latent_size)).unflatten(0, (-1, latent_size))
        values = self.values.read_floats(slice(first * value_size, end * value_size)).unflatten(0, (-1, value_size))
        heads = torch.cat([keys.mT.float(), values.float()], 1).flatten(0, 1)
        return heads[start - first * rows_per_head : stop - first * rows_per_head]

    def as_stored(self) -> StoredTensor:
        """Its rows are read in float32, so a model that is loaded in that precision gets them exactly."""
        dtype = FLOAT_TYPES.get(self.info.ggml_type, PACKED_DTYPE)
        return StoredTensor(self.name, self.shape, dtype, FloatsFile(self))
