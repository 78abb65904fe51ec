"""`cmake --install` of the development build, which costs no build of its own."""

import re
import shutil

import pytest
from installs import outside
from installs.outside import BUILD, CMAKE, run
from toolchain import ROOT, needs_toolkit

import dlop


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run(*CMAKE, "--install", BUILD / "dev", "--prefix", folder / "first", cwd=folder)
    yield (folder / "first").rename(folder / "moved here")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def lib(prefix):
    (library,) = prefix.rglob("libdlop.so")
    return library.parent


def test_a_c_project_finds_the_cmake_package(prefix, tmp_path):
    outside.use_through_cmake(prefix, tmp_path / "consumer")


def test_a_c_project_finds_the_pkg_config_file(lib, tmp_path):
    outside.use_through_pkg_config(lib, tmp_path / "consumer")


def test_it_holds_what_users_need_and_no_more(prefix, lib):
    assert outside.names_in(lib / "dlop") - outside.CUDA_MODULES == outside.CPU_MODULES
    assert {"libdlop_onnxruntime.so", "libdlop_xla.so"} <= outside.names_in(lib)
    assert not [*prefix.rglob("*cpython*")]
    assert (prefix / "share/doc/dlop/examples/embed/embed.c").is_file()
    for library in ("dlpack", "fmt", "onednn"):
        assert (prefix / "share/doc/dlop/licenses" / library / "LICENSE").stat().st_size > 1000
    version = run("pkg-config", "--modversion", "dlop", cwd=prefix, PKG_CONFIG_PATH=lib / "pkgconfig")
    assert version == f"{dlop.__version__}\n"


def test_onednn_loads_under_gcc_7s_runtime_and_prefers_its_own_symbols(lib):
    listing = run("readelf", "--dynamic", "--version-info", lib / "dlop/libdnnl.so.3", cwd=lib)
    assert max(map(int, re.findall(r"GLIBCXX_3\.4\.(\d+)", listing))) <= 24
    assert max(map(int, re.findall(r"CXXABI_1\.3\.(\d+)", listing))) <= 11
    assert "SYMBOLIC" in listing


def test_the_checker_is_a_command(prefix, basics, tmp_path):
    assert "1 op, 0 findings" in run("dlop-check", basics.__file__, "add", cwd=tmp_path, PATH=f"{prefix}/bin")


def test_nothing_leads_back_to_the_checkout(tmp_path):
    # A development build has debug information, which names its sources.
    run(*CMAKE, "--install", BUILD / "dev", "--prefix", tmp_path, "--strip", cwd=tmp_path)
    outside.assert_stands_alone(tmp_path, ROOT)
    shutil.rmtree(tmp_path)


@needs_toolkit
def test_it_holds_the_cuda_modules(lib):
    assert outside.names_in(lib / "dlop") == outside.CPU_MODULES | outside.CUDA_MODULES
