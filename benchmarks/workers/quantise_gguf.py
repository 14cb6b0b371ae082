"""Quantise a GGUF file with llama.cpp's own defaults: `quantise_gguf.py FILE Q4_0 OUTPUT`."""

import ctypes
import sys

import llama_cpp as llama

params = llama.llama_model_quantize_default_params()
params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{sys.argv[2]}")
sys.exit(llama.llama_model_quantize(sys.argv[1].encode(), sys.argv[3].encode(), ctypes.byref(params)))
