"""Prints what the machine has, and fails if PyTorch sees no GPU. Its imports leave bytecode for the tests."""

import importlib
import os
import platform
import sys

import torch

PACKAGES = ("torch", "numpy", "scipy", "jax", "cupy", "ml_dtypes", "transformers", "pytest", "hypothesis")
SLOW_TO_COMPILE = ("scipy.stats", "torch._inductor.compile_fx", "transformers.models.llama.modeling_llama")

print(f"Python {platform.python_version()} on {platform.platform()}, {len(os.sched_getaffinity(0))} cores")
for name in (*PACKAGES, *SLOW_TO_COMPILE):
    try:
        print(name, getattr(importlib.import_module(name), "__version__", "is there"))
    except Exception as error:
        print(f"{name} cannot be imported: {error}")

if not torch.cuda.is_available():
    sys.exit("PyTorch sees no GPU")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
