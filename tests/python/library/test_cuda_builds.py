"""Plugins with .cu files, and the CUDA back end, as far as they go with no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import philox_reference as reference
import pytest
import scipy.stats
import torch
from toolchain import ROOT, build, needs_toolkit, run

import dlop
from dlop.random import Key

MODULES = Path(dlop.__file__).parent / "lib/dlop"
needs_backend = pytest.mark.skipif(not (MODULES / "backend_cuda.so").exists(), reason="no CUDA Toolkit")


def needed(path):
    return {name.split(".so")[0] for name in re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "-d", path))}


@needs_toolkit
@pytest.mark.parametrize("name", ["adamw", "dropout", "sparse", "kernels"])
def test_a_plugin_carries_its_kernels_and_its_runtime(plugin, name):
    path = plugin(name).__file__
    assert ".nv_fatbin" in run("readelf", "-S", "-W", path)
    assert not any(library.startswith("libcu") for library in needed(path))
    assert run("nm", "-D", "--defined-only", "-j", path).split() == ["dlop_plugin_entry"]
    assert all(
        "cuda" in form["devices"] or "any" in form["devices"] for op in plugin(name) for form in op._forms
    )


def test_with_no_nvcc_a_folder_is_built_for_the_cpu(monkeypatch):
    monkeypatch.setenv("DLOP_CUDA", "OFF")
    dropout = dlop.library.compile(ROOT / "examples/dropout").dropout
    assert dropout._forms[0]["devices"] == ["cpu"]
    assert dropout(np.ones(2), p=0).tolist() == [1, 1]
    with pytest.raises(dlop.Error, match=r"kernels\.cu': it needs nvcc"):
        dlop.library.compile(ROOT / "tests/plugins/kernels.cu")


@pytest.mark.parametrize(
    ("choice", "message"), [("on", "cannot run 'nvcc'"), ("0", "must be ON, OFF or AUTO; got '0'")]
)
def test_kernels_that_are_asked_for_are_never_left_out(monkeypatch, tmp_path, choice, message):
    (tmp_path / "kernels.cu").touch()
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DLOP_CUDA", choice)
    with pytest.raises(dlop.Error, match=message):
        dlop.library.compile(tmp_path)


@needs_toolkit
def test_a_path_that_nvcc_would_give_to_a_shell_is_refused(tmp_path):
    source = tmp_path / "a$HOME.cu"
    source.write_text("")
    with pytest.raises(dlop.Error, match=r"nvcc cannot take the path .*, since it has '\$'"):
        dlop.library.compile(source)


@needs_toolkit
@pytest.mark.full
@pytest.mark.parametrize("branch", ["ifdef", "ifndef"])
def test_an_edit_for_either_side_is_compiled(tmp_path, branch):
    source = tmp_path / "côté un" / "edited.cu"
    source.parent.mkdir()
    files = []
    for value in (1, 2, 2):
        source.write_text(
            f"#include <dlop/plugin.hpp>\n#{branch} __CUDA_ARCH__\nconstexpr int kValue = {value};\n#endif\n"
            'DLOP_LIBRARY(edited, lib) { lib.def("same(x: T[N]) -> (y: T[N] views x)"); }\n'
        )
        files.append(dlop.library.compile(source).__file__)
    assert files[0] != files[1] == files[2]


@needs_toolkit
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_curand_states_have_counters_of_their_own(plugin, where):
    seed, offset, first, count = 2**40 + 42, 12, 5, 20_000
    like = torch.empty(count, device=where)
    bits, normal = plugin("curand_states").draw(like, key=Key(seed, offset, first))
    expected = reference.block([offset // 4, 0, first + np.arange(count), 2**31], [seed % 2**32, seed >> 32])
    np.testing.assert_array_equal(bits.cpu().numpy(), expected)
    assert scipy.stats.kstest(normal.cpu().numpy(), "norm").pvalue > 0.01


@needs_backend
def test_no_module_links_a_library_of_nvidias():
    linked = set().union(*map(needed, MODULES.glob("*.so")))
    assert "libc" in linked and [name for name in linked if name.startswith(("libcu", "libnv"))] == []


@needs_backend
@pytest.mark.parametrize(
    ("module", "planner", "source", "library"),
    [
        ("cuda_gemm", "matmul", "cuda/cublaslt.cpp", "cublasLt"),
        ("cuda_conv", "conv", "cuda/cudnn.cpp", "cudnn"),
        ("elementwise_cuda", "elementwise", "nvrtc/compiler.cpp", "nvrtc"),
        ("elementwise_cuda", "row", "nvrtc/compiler.cpp", "nvrtc"),
    ],
)
def test_a_module_loads_only_its_own_library_which_has_all_that_it_imports(module, planner, source, library):
    script = (
        "import ctypes, sys; ctypes.CDLL(sys.argv[1])[sys.argv[2]](); print(open('/proc/self/maps').read())"
    )
    maps = run(sys.executable, "-c", script, MODULES / f"{module}.so", f"dlop_{planner}_planner")
    ((path, name),) = set(re.findall(r"(/\S*/lib(cublasLt|cudnn|nvrtc)\.so\S*)", maps))
    imports = set(re.findall(r"^DLOP_IMPORT\((\w+)\)", (ROOT / "src/backend" / source).read_text(), re.M))
    assert name == library and len(imports) > 10
    assert imports <= set(re.findall(r"(\w+)@@", run("nm", "-D", "--defined-only", path)))


@needs_backend
def test_a_library_that_does_not_load_is_named_with_its_package(tmp_path, monkeypatch):
    source = tmp_path / "caller.cpp"
    source.write_text("""
        #include <cstdio>
        #include <exception>
        extern "C" void report(void (*call)()) {
          try { call(); } catch (const std::exception& error) { std::puts(error.what()); }
        }""")
    caller = build(source, tmp_path / "caller.so")
    (tmp_path / "libcudnn.so.9").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    script = "import ctypes as c, sys; c.CDLL(sys.argv[1]).report(c.CDLL(sys.argv[2]).dlop_conv_planner)"
    assert run(sys.executable, "-c", script, caller, MODULES / "cuda_conv.so") == (
        "cannot load NVIDIA's library, which comes with PyTorch and as the package nvidia-cudnn-cu13: "
        f"{tmp_path}/libcudnn.so.9: file too short\n"
    )


def first_error(**settings):
    script = """if True:
        import ctypes as c, sys
        host = c.CDLL(sys.argv[1])
        host.dlop_wait.restype, host.dlop_error_message.restype = c.c_void_p, c.c_char_p
        print(host.dlop_error_message(c.c_void_p(host.dlop_wait(c.c_int64(2), None))).decode())"""
    command = [sys.executable, "-c", script, MODULES.parent / "libdlop.so"]
    return subprocess.check_output(command, env=os.environ | settings, text=True)


def test_with_no_gpu_a_cuda_tensor_gets_a_clear_error():
    message = first_error(CUDA_VISIBLE_DEVICES="")
    causes = "this machine has no NVIDIA driver|CUDA could not find a GPU|dlop was built without"
    assert re.match(f"cannot use cuda tensors: ({causes})", message), message


@needs_backend
@pytest.mark.parametrize(("suffix", "found"), [("570.86.15", "570.86.15, which is"), ("1.1", "one that is")])
def test_an_old_driver_is_named(basics, tmp_path, suffix, found):
    source = tmp_path / "driver.c"
    source.write_text("int cuDriverGetVersion(int* version) { *version = 12080; return 0; }\n")
    (tmp_path / "libcuda.so.1").symlink_to(build(source, tmp_path / f"libcuda.so.{suffix}"))
    why = f"the NVIDIA driver must be 580 or later, for CUDA 13; found {found} for CUDA 12.8\n"
    assert first_error(LD_LIBRARY_PATH=str(tmp_path)) == f"cannot use cuda tensors: {why}"
    checked = subprocess.run(
        [MODULES.parent / "dlop-check", basics.__file__, "add", "--device", "cuda"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert f"cannot use the device cuda: {why}" in checked.stderr
