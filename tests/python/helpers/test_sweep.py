"""Runs sweep.py under each instruction set that this CPU can be lowered to."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from toolchain import SUPPORT

# ONEDNN_MAX_CPU_ISA's values, each with the flag of /proc/cpuinfo that it needs.
LEVELS = {
    "SSE41": "sse4_1",
    "AVX": "avx",
    "AVX2": "avx2",
    "AVX2_VNNI": "avx_vnni",
    "AVX512_CORE": "avx512bw",
    "AVX512_CORE_VNNI": "avx512_vnni",
    "AVX512_CORE_BF16": "avx512_bf16",
    "AVX512_CORE_FP16": "avx512_fp16",
    "AVX512_CORE_AMX": "amx_bf16",
    "AVX512_CORE_AMX_FP16": "amx_fp16",
}
FLAGS = re.search(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0].split()


@pytest.fixture(scope="module")
def sweep(plugin):
    command = [sys.executable, SUPPORT / "sweep.py"]
    command += [plugin(name).__file__ for name in ("helpers", "gemm_relu", "conv_relu")]

    def run(seed, count, **settings):
        # It uses more threads than a small machine has cores, where spinning would only delay the others.
        env = os.environ | {"OMP_WAIT_POLICY": "passive"} | settings
        words = ["timeout", str(60 + count // 3), *command, str(seed), str(count)]
        done = subprocess.run(words, env=env, capture_output=True, text=True)
        cases = done.stdout.splitlines()
        assert (done.returncode, len(cases)) == (0, count), f"{cases[-1:]}\n{done.stderr}"

    return run


@pytest.mark.parametrize("count", [300, pytest.param(3000, marks=pytest.mark.full)])
@pytest.mark.parametrize("level", LEVELS)
def test_every_instruction_set(sweep, level, count):
    if LEVELS[level] not in FLAGS:
        pytest.skip(f"this CPU has no {LEVELS[level]}")
    sweep(100_000 * list(LEVELS).index(level), count, ONEDNN_MAX_CPU_ISA=level)
