"""What `compile` and `dlop build` take besides the sources, and what their default flags do."""

import re
import shlex
import sys

import numpy as np
import pytest
from toolchain import INCLUDE, PLUGINS, clang, needs_toolkit, run

import dlop

X = np.ones((2, 3), np.float32)
CONSTANT = """
#include <dlop/plugin.hpp>
%s
void number(dlop::Output y) { *y.data<double>() = %s; }
DLOP_LIBRARY(numbers, lib) { lib.def("number() -> (y: f64[])").compute<number>(); }
"""


@pytest.fixture(scope="module")
def debug():
    return dlop.library.compile(PLUGINS / "rows.cpp", debug=True)


@pytest.mark.parametrize(
    ("how", "at", "index", "tensor", "sizes"),
    [
        ("read", 3, "1, 3", "'x'", "2, 3"),
        ("read", -1, "1, -1", "'x'", "2, 3"),
        ("view", 3, "3, 0", "'x'", "3, 2"),
        ("list", 5, "5", "'others[1]'", "5"),
        ("slice", 4, "3", "'y'", "3"),
        ("write", 2, "2, 0", "'y'", "2, 3"),
        ("own", 6, "6", "the kernel's own memory", "6"),
    ],
)
def test_a_debug_build_names_the_op_the_tensor_and_the_index(debug, how, at, index, tensor, sizes):
    others = [np.ones(9, np.float32), np.ones(5, np.float32)]
    debug.misuse(X, others, how, 1)
    with pytest.raises(dlop.Error) as caught:
        debug.misuse(X, others, how, at)
    said = str(caught.value).replace("(2, 1)", "(2, 0)")  # either thread may be first
    assert (
        said == f"misuse: the index ({index}) is out of range for a view of {tensor} with the sizes [{sizes}]"
    )


def test_a_debug_build_has_its_variables(debug):
    assert "others" in run("readelf", "--string-dump=.debug_str", debug.__file__)


@needs_toolkit
def test_views_compile_for_a_gpu_with_their_checks(tmp_path):
    (tmp_path / "k.cu").write_text("""
        #include <dlop/plugin/cuda.hpp>
        void add(dlop::OpResource& res, dlop::Input x, dlop::Output y) {
          const auto from = x.as<float, 2>();
          const auto to = y.as<dlop::f16, 2>();
          dlop::launch(res, to.size(0), [=] __device__(int64_t i) { to(i, 0) = 1, to[i][0] += from(i, 1); });
        }
        DLOP_LIBRARY(on_gpu, lib) { lib.def("add(x: f32[M, N]) -> (y: f16[M, N])").compute<add>(dlop::cuda); }
    """)
    lib = dlop.library.compile(tmp_path / "k.cu", debug=True)
    assert "fault_on_device" in run("strings", lib.__file__)


def test_flags_folders_and_libraries(tmp_path):
    folder = tmp_path / "my libs, etc"
    folder.mkdir()
    (folder / "mine.h").write_text('extern "C" int mine(), shared();')
    (tmp_path / "p.cpp").write_text(CONSTANT % ("#include <mine.h>", "mine() + shared() + MORE"))
    (folder / "shared.c").write_text("int shared(void) { return 10; }")
    run(
        "cc",
        "-shared",
        "-fPIC",
        folder / "shared.c",
        "-o",
        folder / "libshared.so",
        "-Wl,-soname,libshared.so",
    )
    for value, more in (1, 100), (2, 100), (2, 200):
        (folder / "mine.c").write_text(f"int mine(void) {{ return {value}; }}")
        run("cc", "-c", "-fPIC", folder / "mine.c", "-o", folder / "mine.o")
        run("ar", "rcs", folder / "libmine.a", folder / "mine.o")
        options = {"flags": [f"-DMORE={more}", f"-L{folder}"], "include_dirs": [folder]}
        lib = dlop.library.compile(tmp_path / "p.cpp", libraries=["mine", folder / "libshared.so"], **options)
        assert lib.number() == value + 10 + more

    command = (
        "build",
        tmp_path / "p.cpp",
        "-o",
        tmp_path / "p.so",
        "--debug",
        "-I",
        folder,
        "--flag=-DMORE=DLOP_DEBUG",
    )
    run(sys.executable, "-m", "dlop", *command, "-l", folder / "libmine.a", "-l", folder / "libshared.so")
    assert (
        run(sys.executable, "-c", f"import dlop; print(dlop.library.load('{tmp_path}/p.so').number())")
        == "13.0\n"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flags": "-O1"}, "'flags' must be a list of strings that are not empty; got '-O1'"),
        ({"libraries": [3]}, "'libraries' must be a list of strings that are not empty; got [3]"),
        ({"include_dirs": ["/no/such"]}, "'include_dirs' must have folders; there is none at '/no/such'"),
        ({"libraries": ["/no/such.a"]}, "'libraries' must have names or files; there is no '/no/such.a'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(dlop.Error, match=re.escape(f"compile: {message}")):
        dlop.library.compile(PLUGINS / "rows.cpp", **options)


def flushes_to_zero(loading):
    script = f"import ctypes, dlop; {loading}; print(float('1e-310') * 1 == 0)"
    return run(sys.executable, "-c", script) == "True\n"


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast"])
def test_fast_math_leaves_the_process_alone(tmp_path, flag):
    (tmp_path / "p.cpp").write_text(CONSTANT % ("", "1"))
    built = dlop.library.compile(tmp_path / "p.cpp", flags=[flag]).__file__
    assert not flushes_to_zero(f"ctypes.CDLL('{built}')")

    startup = run("c++", "-print-file-name=crtfastmath.o").strip()
    run("c++", "-shared", "-fPIC", INCLUDE, tmp_path / "p.cpp", startup, "-o", tmp_path / "p.so")
    assert flushes_to_zero(f"ctypes.CDLL('{tmp_path}/p.so')")
    assert not flushes_to_zero(f"dlop.library.load('{tmp_path}/p.so')")


def test_plain_loops_become_vector_code(tmp_path):
    loops = """
        #include <cmath>
        __attribute__((noinline)) void roots(float* x, int n) {
          for (int i = 0; i < n; ++i) x[i] = std::sqrt(x[i]);
        }
        __attribute__((noinline)) float total(const float* x, int n) {
          float sum = 0;
        #pragma omp simd reduction(+ : sum)
          for (int i = 0; i < n; ++i) sum += x[i];
          return sum;
        }
        float data[99];
    """
    (tmp_path / "p.cpp").write_text(CONSTANT % (loops, "(roots(data, y.rank()), total(data, y.rank()))"))
    listing = run("objdump", "-d", dlop.library.compile(tmp_path / "p.cpp").__file__)
    assert "sqrtps" in listing
    assert "addps" in listing


@pytest.mark.parametrize(
    "kernel", ["template <class T> void f(dlop::Input) {}", "void f(dlop::Input); void f(int);"]
)
def test_a_template_as_a_kernel_is_explained(tmp_path, kernel):
    source = f'#include <dlop/plugin.hpp>\n{kernel}\nDLOP_LIBRARY(m, lib) {{ lib.def("").compute<f>(); }}'
    (tmp_path / "p.cpp").write_text(source)
    with pytest.raises(
        dlop.Error, match=r"p.cpp': compute<f>\(\) .* not a template .* compute<f<float>>\(\)"
    ):
        dlop.library.compile(tmp_path / "p.cpp")


@pytest.mark.parametrize("function", ["[](auto v) { return std::exp(v); }", "[](float v) { return v; }"])
def test_scalar_code_on_vectors_is_explained(tmp_path, function):
    (tmp_path / "p.cpp").write_text(f"""#include <cmath>
        #include <dlop/simd.hpp>
        void f(dlop::Row<float> x) {{ dlop::simd::map(x, x, {function}); }}""")
    with pytest.raises(dlop.Error, match=r"p.cpp': a lambda of dlop::simd gets vectors. Take them as `auto`"):
        dlop.library.compile(tmp_path / "p.cpp")


def test_clang_has_no_flag_to_warn_of(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join(map(str, clang("clang++"))))
    (tmp_path / "seven.cpp").write_text(CONSTANT % ("", "SEVEN"))
    lib = dlop.library.compile(
        tmp_path / "seven.cpp", flags=["-Werror", "-DSEVEN=7"], include_dirs=[tmp_path]
    )
    assert lib.number() == 7


@pytest.mark.parametrize("debug", [False, True])
def test_a_debug_build_is_not_optimised(tmp_path, debug):
    macro = "#ifndef __OPTIMIZE__\n#define __OPTIMIZE__ 0\n#endif"
    (tmp_path / "level.cpp").write_text(CONSTANT % (macro, "__OPTIMIZE__"))
    assert dlop.library.compile(tmp_path / "level.cpp", debug=debug).number() == (not debug)
