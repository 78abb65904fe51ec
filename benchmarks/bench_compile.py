"""The time to compile and link a minimal C++ plugin, beside the same op for TVM-FFI."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

from harness import best_times, report
from tvm_ffi import libinfo

import dlop

OURS = """
#include <dlop/plugin.hpp>

void add_one(dlop::Input x, dlop::Output y) {
  for (int64_t i = 0; i < x.size(0); ++i) y.data<float>()[i] = x.data<float>()[i] + 1;
}

DLOP_LIBRARY(minimal, lib) { lib.def("add_one(x: f32[N]) -> (y: f32[N])").compute<add_one>(); }
"""
THEIRS = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

void add_one(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  for (int64_t i = 0; i < x.size(0); ++i) {
    static_cast<float*>(y.data_ptr())[i] = static_cast<float*>(x.data_ptr())[i] + 1;
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_one, add_one);
"""


def build(folder: str, source: str, *flags: str) -> None:
    command = ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-xc++", "-", "-xnone"]
    subprocess.run([*command, *flags, "-o", f"{folder}/plugin.so"], input=source, text=True, check=True)


with tempfile.TemporaryDirectory() as folder:
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    ours, theirs = best_times(
        partial(build, folder, OURS, f"-I{Path(dlop.__file__).parent / 'include'}"),
        partial(build, folder, THEIRS, *includes, libinfo.find_libtvm_ffi()),
        rounds=5,
    )
report("compile and link a minimal C++ plugin", ours, "TVM-FFI", theirs, 0.5)
