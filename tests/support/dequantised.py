"""Give a model of transformers' the values of a quantised save, read with nothing but the manual's table."""

import json
import math

import torch
from safetensors.torch import load_file

from litgen.checkpoints.format_names import our_name
from litgen.model.weights import base_weights
from tests.support.tiny import load


def _indices(piece, axis, size):
    return torch.cat([torch.arange(start, end) for start, end in piece.get(axis) or [(0, size)]])


def _dequantise_piece(tensors, piece, packing, num_columns):
    key = piece["key"]
    bits = {"int4": 4, "int8": 8}[packing["kind"]]
    codes = ((tensors[f"{key}.words"][..., None] >> torch.arange(0, 32, bits)) & (2**bits - 1)).flatten(1)
    scales = tensors[f"{key}.scales"].float().repeat_interleave(piece["group"], 1)
    zeros = tensors[f"{key}.zeros"].float().repeat_interleave(piece["group"], 1) / 2 ** (8 - bits)
    values = (scales * (codes - zeros))[:, :num_columns]
    return values * tensors[f"{key}.gains"] if packing["balanced"] else values


def _read_quantised_matrices(saved):
    manifest = json.loads((saved / "litgen.json").read_text())
    tensors_by_rank = [{} for _ in range(manifest["tensor_parallel"])]
    for file, entry in manifest["files"].items():
        tensors_by_rank[entry["rank"]] |= load_file(saved / file)
    for name, entry in manifest["weights"].items():
        if not entry.get("packing"):
            continue
        matrix = torch.full((math.prod(entry["shape"][:-1]), entry["shape"][-1]), torch.nan)
        for piece in entry["pieces"]:
            rows = _indices(piece, "rows", matrix.shape[0])
            columns = _indices(piece, "columns", matrix.shape[1])
            tensors = tensors_by_rank[piece["rank"]]
            matrix[rows[:, None], columns] = _dequantise_piece(tensors, piece, entry["packing"], len(columns))
        yield our_name(name), matrix


def copy_dequantised_weights(model, base, saved):
    """Overwrite the weights that `model` has from `base` with those of `saved`, which is `base` quantised.

    The weights are random, so a row's values tell where `model` keeps it, under any name, order or transposition.
    """
    places = {}
    for weight in model.parameters():
        if weight.dim() > 1:
            matrices = [weight.data.flatten(0, -2), *(weight.data if weight.dim() == 3 else ())]
            places |= {vector.numpy().tobytes(): vector for matrix in matrices for vector in (*matrix, *matrix.T)}
    originals = base_weights(load(base))
    matrices = dict(_read_quantised_matrices(saved))
    assert matrices
    for name, matrix in matrices.items():
        for original, dequantised in zip(originals[name].detach().flatten(0, -2), matrix, strict=True):
            places[original.numpy().tobytes()].copy_(dequantised)
