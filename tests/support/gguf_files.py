"""The GGUF files that llama.cpp's tools wrote (see `tests/fixtures/write_gguf.py`), and changed copies of them."""

from pathlib import Path

import gguf
import numpy as np

FOLDER = Path(__file__).parents[1] / "fixtures" / "gguf"
IDS = [(index * index * 37 + index * 11 + 5) % 600 for index in range(72)]  # longer than any window or trained context
NUM_LOGITS = 16  # of each position, that are stored
AWKWARD = [
    "",
    " ",
    "Hello world",
    " leading, and trailing  ",
    "a  b   c    d     e\t\tf \t g" + " " * 21 + "h",
    "one\ntwo\n\nthree \n \n  four\r\nfive\r\r\n\n",
    "I'm sure it's HE'LL they'Re o'clock 'tis don\u2019t ''s",
    "1 22 333 4444 55555 1234567 3.14159 1,000,000 x86_64 \u0663\u0664\u0665\u0666 \u00b2\u00bd\u2167",
    "camelCaseHTTPServer snake_case \u00c9COLE \u00dcberGr\u00f6\u00dfe "
    "\u041f\u0440\u0438\u0432\u0435\u0442\u041c\u0438\u0440",
    "caf\u00e9 cafe\u0301 \u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \ufb01n",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002abc\u3053\u3093\u306b\u3061\u306f12\u30ab\u30ca \uc548\ub155",
    "\U0001f999 \U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f!!! \u2026 \u00a0\u3000\u2028\u200b\ufeff",
    "def f(x):\n    return {'a': [x**2]}  # ok?\n\t}/\n//$a+b<=c^~|`d` (e) .net",
    "https://example.org/a/b?c=d&e=f#g user@example.org C:\\dir",
    "\x00\x01\x1b[0m\x7f\x85 \u2581under \u0120G <0x41> [PAD639]",
    "<|im_start|>user\n hi <|im_end|>  \n<|im_start|><|im_start|>x<think> y<|im_end <|endoftext|> z",
    "<s> a</s> b <unk>c",
]


def path_of(name):
    return FOLDER / f"{name}.gguf"


def dequantised(path):
    """Return each tensor as the `gguf` package reads it."""
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def rewrite(name, output, keys=(), tensors=()):
    """Copy a file with other keys or tensors. `None` removes one, and a tensor may be its bytes and their type."""
    reader = gguf.GGUFReader(path_of(name))
    keys = dict(keys)
    architecture = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(output, architecture)
    for key, field in reader.fields.items():
        if key not in keys and key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for tensor_name, tensor in (stored | dict(tensors)).items():
        if isinstance(tensor, np.ndarray):
            writer.add_tensor(tensor_name, tensor)
        elif tensor is not None:
            writer.add_tensor(tensor_name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(output)
