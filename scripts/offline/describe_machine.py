"""Prints what the machine has, and fails if PyTorch sees no GPU. Its imports leave bytecode for the tests."""

import importlib
import os
import platform
import sys

import torch

print(f"Python {platform.python_version()} on {platform.platform()}, {len(os.sched_getaffinity(0))} cores")
for name in ("torch", "numpy", "scipy", "jax", "cupy", "ml_dtypes", "pytest", "hypothesis"):
    try:
        print(name, importlib.import_module(name).__version__)
    except Exception as error:
        print(f"{name} cannot be imported: {error}")
for name in ("scipy.stats", "torch._inductor.compile_fx"):
    importlib.import_module(name)

if not torch.cuda.is_available():
    sys.exit("PyTorch sees no GPU")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
