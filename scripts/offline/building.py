"""Builds an unpacked bundle with the machine's own tools, and carries that work over to another machine."""

import lzma
import os
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import processes

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
TREE = BUILD / "offline"
BYTECODE = BUILD / "bytecode"
CACHES = ("ccache", "cache")  # the compilers', and dlop's own of plugins and kernels

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(TREE / "python"), str(BUILD / "carried"), os.environ.get("PYTHONPATH")])
    ),
    "PATH": os.pathsep.join([str(TREE / "bin"), *os.get_exec_path()]),
    # Each of many processes imports PyTorch, whose own folder may have no bytecode and be read-only.
    "PYTHONPYCACHEPREFIX": str(BYTECODE),
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "DLOP_CACHE_DIR": str(BUILD / "cache"),
    "CCACHE_DIR": str(BUILD / "ccache"),
    "CCACHE_BASEDIR": str(ROOT),
    "CCACHE_COMPILERCHECK": "content",
    "CCACHE_MAXSIZE": "400M",  # two builds
    "CCACHE_NOCOMPRESS": "1",  # the archive of all its files is then far smaller
}


def forget_other_bundles() -> None:
    """A bundle may be unpacked over an earlier one, and its files' dates do not tell which have changed.

    Nor can CMake go on with a build whose folder has moved.
    """
    stamp, own = TREE / "bundle-id", (BUILD / "bundle-id").read_bytes() + os.fsencode(ROOT)
    if stamp.exists() and stamp.read_bytes() == own:
        return
    for stale in (TREE, BYTECODE / ROOT.relative_to("/")):
        if stale.exists():
            shutil.rmtree(stale)
    TREE.mkdir()
    stamp.write_bytes(own)


def link_package() -> None:
    """Puts the Python sources beside what CMake builds, and the command `dlop` on the PATH."""
    for source in (ROOT / "python/dlop").iterdir():
        link = TREE / "python/dlop" / source.name
        link.unlink(missing_ok=True)
        link.symlink_to(source)
    command = TREE / "bin/dlop"
    command.parent.mkdir(exist_ok=True)
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m dlop "$@"\n', encoding="utf-8")
    command.chmod(0o755)


def build(with_simulated_device: bool, log: Path, deadline: float) -> str:
    """What went wrong, or nothing. All that can be built is, so that its tests can run."""
    forget_other_bundles()
    settings = {
        "CMAKE_PREFIX_PATH": BUILD / "native",
        "DLOP_CUDA": "ON",
        "DLOP_PYTHON": "ON",
        "DLOP_TEST_DEVICE": "ON" if with_simulated_device else "OFF",
        "Python_EXECUTABLE": sys.executable,
        **{f"CMAKE_{name}_COMPILER_LAUNCHER": BUILD / "carried/bin/ccache" for name in ("C", "CXX", "CUDA")},
    }
    configure: processes.Command = [
        "cmake",
        "-B",
        TREE,
        "-G",
        "Ninja",
        *(f"-D{name}={value}" for name, value in settings.items()),
    ]
    if fault := processes.run(configure, log, ROOT, ENVIRONMENT, deadline):
        return f"cmake: {fault}"
    link_package()
    # The kernels take longest, so they start first.
    targets = ["cuda", "runtime", "bridges", "dlop_check", *["test_device"] * with_simulated_device]
    fault = processes.run(["ninja", "-C", TREE, "-k", "0", *targets], log, ROOT, ENVIRONMENT, deadline)
    return fault and f"ninja: {fault}"


def save_caches(archive: Path) -> None:
    # A fast preset, with a window that finds the CUDA runtime again in each plugin.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 16 << 20}]
    with lzma.open(archive, "wb", filters=filters) as file, tarfile.open(fileobj=file, mode="w") as packed:
        for name in CACHES:
            if (BUILD / name).exists():
                packed.add(BUILD / name, name)


def restore_caches(archive: Path) -> None:
    """Raises OSError, EOFError or tarfile.TarError."""
    with tarfile.open(archive) as packed:
        members = packed.getmembers()
        for member in members:
            if member.name.split("/")[0] not in CACHES or ".." in member.name.split("/"):
                raise tarfile.TarError(f"it holds '{member.name}', which is no part of a build's cache")
        packed.extractall(BUILD, members, filter="data")
