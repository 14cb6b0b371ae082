"""Quantise an fp16 export with optimum-cli's defaults: `quantise_openvino.py FOLDER int4 GROUP_SIZE OUTPUT`.

optimum-cli itself would trace the model again for each format.
"""

import shutil
import sys
from pathlib import Path

import nncf
import openvino

source, weight_format, group_size, target = sys.argv[1:]
model = openvino.Core().read_model(Path(source) / "openvino_model.xml")
if weight_format == "int8":
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
else:
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=int(group_size))

# Only an unquantised export asks for a 16-bit KV cache.
options = model.get_rt_info("runtime_options").value
options.pop("KV_CACHE_PRECISION", None)
model.set_rt_info(options, "runtime_options")

shutil.copytree(source, target, ignore=shutil.ignore_patterns("openvino_model.*"))
openvino.save_model(model, Path(target) / "openvino_model.xml", compress_to_fp16=False)
