"""The private attributes of tensorizer that litgen relies on."""

import gc
import time
import weakref

import pytest
import torch

from litgen.checkpoints import tensorized

tensorizer = pytest.importorskip("tensorizer")


def test_tensors_are_listed_read_in_any_order_and_not_kept(tmp_path):
    tensors = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}
    path = tmp_path / "model.tensors"
    tensorized.write_tensorized(path, iter(tensors.items()), None)

    file = tensorized.Tensorized(path, None)
    assert list(file.listing()) == [("a", (2, 3), torch.float32), ("b", (4,), torch.bfloat16)]
    for name in ("b", "a", "b"):
        assert torch.equal(file.tensor(name), tensors[name])
    file.close()

    with tensorizer.TensorDeserializer(path.open("rb"), lazy_load=True, device="cpu") as reader:
        read = weakref.ref(reader["a"])
        assert read() is not None
        attributes = set(vars(reader))
        tensorized._forget(reader, tensorized._index_entries(reader)[0])
        deadline = time.monotonic() + 10
        while read() is not None and time.monotonic() < deadline:  # the library's reading thread may still hold it
            gc.collect()
            time.sleep(0.01)
        assert read() is None
        assert set(vars(reader)) == attributes


def test_the_check_for_libsodium_agrees_with_the_library():
    if tensorized._has_libsodium():
        assert len(tensorizer.EncryptionParams.random().key) == 32
    else:
        with pytest.raises(RuntimeError):
            tensorizer.EncryptionParams.random()
