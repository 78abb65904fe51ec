import subprocess

import numpy as np
import philox_reference as reference
import pytest
import torch
from numpy.testing import assert_array_equal
from toolchain import INCLUDE, NATIVE, PLUGINS, ROOT, WARNINGS, build, needs_toolkit, run

import dlop

HEADERS = sorted(
    path.relative_to(ROOT / "include")
    for path in (ROOT / "include/dlop").glob("plugin/**/*.h*")
    # Only nvcc takes the first two, and loops.hpp includes the third once for each instruction set.
    if path.name not in ("cuda.hpp", "curand.hpp", "lanes.hpp")
)


def check_with(compiler, standard, *sources):
    flags = [f"-std={standard}", *WARNINGS, INCLUDE]
    if compiler == "gcc":
        run("cc", "-fsyntax-only", *flags, *sources)
    else:
        # clang-tidy is the Clang front end that the project installs. It insists on one check of its own.
        checks = "{Checks: '-*,clang-diagnostic-*,misc-unused-alias-decls', HeaderFilterRegex: '.*'}"
        run("clang-tidy", f"--config={checks}", "--warnings-as-errors=*", *sources, "--", *flags)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("standard", ["c99", "c17", "c++17", "c++20"])
def test_the_headers_compile_without_warnings(compiler, standard, tmp_path):
    cpp = [
        PLUGINS / "authoring.cpp",
        PLUGINS / "authoring_helpers.cpp",
        ROOT / "examples/dropout/dropout.cpp",
        tmp_path / "all.cpp",
    ]
    cpp[-1].write_text("".join(f"#include <{header}>\n" for header in ("dlop/plugin.hpp", *HEADERS)))
    c = [PLUGINS / "authoring_philox.c", ROOT / "examples/basics/basics.c"]
    check_with(compiler, standard, *(cpp if "+" in standard else c))


@pytest.mark.full
@pytest.mark.parametrize("header", HEADERS, ids=str)
def test_each_header_stands_alone(header, tmp_path):
    (tmp_path / "alone.cpp").write_text(f"#include <{header}>\n")
    check_with("gcc", "c++17", tmp_path / "alone.cpp")


def test_the_layer_includes_no_slow_standard_header():
    included = run("c++", "-std=c++17", "-M", INCLUDE, ROOT / "examples/gemm_relu/gemm_relu.cpp").split()
    names = {path.rpartition("/")[2] for path in included}
    assert "type_traits" in names
    assert not names & {"string", "vector", "functional", "stdexcept", "memory", "algorithm", "immintrin.h"}


@pytest.mark.parametrize(
    ("code", "use", "message"),
    [
        ("void f(Input, int) {}", "compute<f>()", "dlop: a kernel cannot take this type"),
        ("void f(Shape) {}", "compute<f>()", "dlop: a kernel cannot take this type"),
        ("void f(Optional<int>) {}", "compute<f>()", "dlop: a kernel cannot take this type"),
        ("void f(Input) {}", "infer<f>()", "dlop: an inference callback cannot take this type"),
        ("int f(Input) { return 0; }", "compute<f>()", "must be a function returning void"),
        ("void f(State<int>, State<char>) {}", "compute<f>()", "dlop: a kernel may take only one State"),
        ("void f(Input x) { x.data<Str>(); }", "compute<f>()", "dlop: this type has no dtype"),
        ("void f(RowSparseInput x) { x.indptr(); }", "compute<f>()", "dlop: only a CSR tensor has an indptr"),
        ("void f(CsrOutput y) { y.allocate(1); }", "compute<f>()", "needs allocate(count, index_dtype)"),
        ('void f(OpResource r, Input x) { r.call("g", {}, {x}); }', "compute<f>()", "must be a dlop::Output"),
        ("void f(Input x) { *x.transposed().data<float>() = 1; }", "compute<f>()", "read-only"),
        ("void f(Input x) { Input dangling = x.transposed(); }", "compute<f>()", "deleted"),
    ],
)
def test_a_mistake_is_one_readable_compile_error(code, use, message):
    source = f"""#include <dlop/plugin.hpp>
        using namespace dlop;
        {code}
        DLOP_LIBRARY(mistaken, lib) {{ lib.def("").{use}; }}"""
    command = ["c++", "-std=c++17", "-fsyntax-only", INCLUDE, "-xc++", "-"]
    output = subprocess.run(command, input=source, capture_output=True, text=True).stderr
    (error,) = (line for line in output.splitlines() if "error: " in line)
    assert message in error


def test_cmake_builds_plugins_with_one_export_and_nothing_of_ours():
    run("cmake", "--build", ROOT / "build/dev", "--target", "basics", "intgemm")
    for name in ("basics", "intgemm"):
        path = ROOT / f"build/dev/examples/{name}.so"
        assert run("nm", "-D", "--defined-only", "--just-symbols", path).split() == ["dlop_plugin_entry"]
        assert "dlop" not in run("nm", "-D", "--undefined-only", path)
        assert "libdlop" not in run("readelf", "-d", path)


def test_cmake_refuses_an_undefined_symbol_wherever_the_project_lies(tmp_path):
    project = tmp_path / "mes opérateurs"
    project.mkdir()
    (project / "hole.c").write_text("int missing(void); int dlop_plugin_entry(void) { return missing(); }")
    (project / "whole.c").write_text("int dlop_plugin_entry(void) { return 0; }")
    (project / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(mine C)
        add_library(dlop::headers INTERFACE IMPORTED)
        include("{ROOT}/cmake/DlopAddPlugin.cmake")
        dlop_add_plugin(whole whole.c)
        dlop_add_plugin(hole hole.c)""")
    run("cmake", "-GNinja", "-S", project, "-B", project / "out")
    done = subprocess.run(["ninja", "-k0", "-C", project / "out"], capture_output=True, text=True)
    assert "undefined reference to `missing'" in done.stdout
    assert [path.name for path in project.glob("out/*.so")] == ["whole.so"]


def test_plugins_of_every_runtime_share_one_host(plugin, tmp_path):
    libcxx = [
        "-nostdinc++",
        "-isystem",
        NATIVE / "include/c++/v1",
        "-nodefaultlibs",
        f"-Wl,-rpath,{NATIVE}/lib",
    ]
    libcxx += [NATIVE / "lib/libc++.so.1", NATIVE / "lib/libc++abi.so.1", "-lc", "-lgcc_s", "-lgcc"]
    runtimes = [
        ("libstdc++ ABI 0", 8, ["-D_GLIBCXX_USE_CXX11_ABI=0"]),
        ("libstdc++ ABI 1", 32, ["-D_GLIBCXX_USE_CXX11_ABI=1"]),
        ("libc++", 24, libcxx),
    ]
    source = PLUGINS / "authoring_runtime.cpp"
    libraries = [
        dlop.library.load(build(source, tmp_path / f"{size}.so", f"-DNAME=runtime_{size}", *flags))
        for _, size, flags in runtimes
    ]
    assert plugin("basics").square(np.array([3.0])) == 9
    for library, (name, size, _) in zip(libraries, runtimes, strict=True):
        with pytest.raises(dlop.Error) as caught:
            library.string_size(throws=True)
        assert f"string_size: thrown on {name}" in str(caught.value)
        assert library.string_size() == size


CUDA_PLUGIN = """
#include <dlop/plugin.hpp>

template <class T>
__global__ void fill(dlop::RandomKey key, T* y) {
  y[threadIdx.x] = T(key.uniform(threadIdx.x));
  y[threadIdx.x] = T(y[threadIdx.x] + key.normal(threadIdx.x, 1));
}

void noise(dlop::OpResource& res, dlop::Input, dlop::Output y) {
  dlop::dispatch_float(y.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if (res.device().device_type == kDLCUDA) {
      fill<<<1, y.numel(), 0, static_cast<cudaStream_t>(res.stream())>>>(res.random(), y.data<T>());
      return;
    }
    float* numbers = res.workspace<float>(y.numel());
    res.random().fill_uniform(0, y.numel(), numbers);
    dlop::vectorized([&] { for (int64_t i = 0; i < y.numel(); ++i) y.data<T>()[i] = T(numbers[i]); });
  });
}

DLOP_LIBRARY(by_nvcc, lib) {
  lib.def("noise(x: T[N]) -> (y: T[N])").compute<noise>(dlop::cpu | dlop::cuda).draws(3);
}
"""
NVCC = ["nvcc", INCLUDE, "-Werror=all-warnings", "-Xcompiler=-fPIC,-Wall,-Wextra,-Werror"]


@needs_toolkit
def test_nvcc_builds_device_code_and_the_cpu_path_runs(tmp_path):
    (tmp_path / "noise.cu").write_text(CUDA_PLUGIN)
    run(*NVCC, "-std=c++17", "-shared", tmp_path / "noise.cu", "-o", tmp_path / "noise.so")
    y = dlop.library.load(tmp_path / "noise.so").noise(torch.empty(300), key=dlop.random.Key(7, 0))
    assert_array_equal(y.numpy(), reference.uniform(reference.bits(7, 0, 0, 300)))


@needs_toolkit
@pytest.mark.full
@pytest.mark.parametrize("standard", ["c++17", "c++20"])
@pytest.mark.parametrize(
    "source",
    [PLUGINS / "authoring.cpp", PLUGINS / "authoring_helpers.cpp", ROOT / "examples/dropout/dropout.cpp"],
    ids=lambda path: path.stem,
)
def test_nvcc_takes_the_whole_layer(source, standard, tmp_path):
    run(*NVCC, f"-std={standard}", "-x", "cu", "-c", source, "-o", tmp_path / "plugin.o")
