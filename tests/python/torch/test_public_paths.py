"""The bridge without any of PyTorch's private names, as in a release that lacks them."""

import os
import subprocess
import sys

import pytest
import torch
from toolchain import ROOT

from dlop.torch import _private, _runtime

# What only private names give: torch.func.grad, a view's base, and direct calls that skip the operator.
NEEDS_PRIVATE_NAMES = (
    "a_gradient_is_never_lost or a_write_never_loses or stay_off or without_memory or autograd_sees"
    " or negated or inference_tensors or transforms_inside_a_graph"
) + " or register_auto" * (torch.__version__ < "2.11")


def run_publicly(*arguments):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not gpu",
        "-k",
        f"not ({NEEDS_PRIVATE_NAMES})",
        *arguments,
    ]
    environment = {**os.environ, "DLOP_TORCH_PRIVATE": "0"}
    done = subprocess.run(command, cwd=ROOT / "tests/python", env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


def test_the_switch_decides_whether_the_probes_find_their_names():
    assert (_runtime.HAS_NATIVE_AUTOGRAD, _private.native_probe() is not None) == (_private.ALLOWED,) * 2


def test_calls_and_gradients():
    files = "direct_calls", "gradients", "operators", "overrides", "sparse"
    switch = "torch/test_public_paths.py::test_the_switch_decides_whether_the_probes_find_their_names"
    run_publicly(switch, "core/test_torch_tensors.py", *(f"torch/test_{name}.py" for name in files))


@pytest.mark.full
def test_compiling_and_sharding():
    run_publicly("torch/test_compile.py", "torch/test_distributed.py")
