"""What nvcc needs that the other compilers do not."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from dlop._core.errors import Error

# It preprocesses a file once for the device and once for the host.
PASSES = [(), ("-Xcompiler=-U__CUDA_ARCH__",)]

# Machine code for Ampere, Ada and Hopper, and PTX for later GPUs to compile as they load it.
_TARGETS = ("-arch=compute_80", "-code=sm_80,sm_90,compute_80")
_TARGET_OPTIONS = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")
# nvcc runs its steps through a shell, and splits some options at commas.
_SPECIAL = frozenset('"$`\\,\n')


def options(host_flags: Iterable[str], given: Sequence[str]) -> list[str]:
    """The options that come before the user's own, which are `given`."""
    targets = () if any(option.startswith(_TARGET_OPTIONS) for option in given) else _TARGETS
    return [*(f"-Xcompiler={flag}" for flag in host_flags), *targets]


def check_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        if special := _SPECIAL.intersection(str(path)):
            raise Error(f"nvcc cannot take the path '{path}', since it has {min(special)!r}")


def runtime_options(nvcc: str) -> list[str]:
    """Links the CUDA runtime statically, so that the plugin loads on a machine with no CUDA."""
    toolkit = Path(shutil.which(nvcc) or nvcc).resolve().parent.parent
    return [f"-L{toolkit / 'lib64'}", f"-L{toolkit / 'lib'}", "-lcudart_static", "-ldl", "-lrt", "-lpthread"]
