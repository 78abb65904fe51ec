from pathlib import Path

import pytest
import torch

import dlop


@pytest.fixture(scope="session")
def standard():
    return dlop.library.load(Path(dlop.__file__).parent / "lib/dlop/ops.so")


@pytest.fixture(scope="module")
def ops(standard, device):
    return device.library(standard)


RARE = [pytest.param(dtype, marks=pytest.mark.full) for dtype in (torch.float16, torch.float64)]


@pytest.fixture(params=[torch.float32, torch.bfloat16, *RARE], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
