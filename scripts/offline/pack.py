"""Archive the sources with what a GPU machine may lack: DLPack, fmt, oneDNN, nanobind and ccache."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import auditwheel
import nanobind
from commands import COMMANDS

import dlop
from dlop._build.files import move_into_place, scratch_beside
from dlop._core.errors import Error

ROOT = Path(__file__).resolve().parents[2]
NATIVE = ROOT / "build/native"
NATIVE_PACKAGES = ("dlpack", "fmt", "onednn")
ADAPTED_ONEDNN = Path(dlop.__file__).parent / "lib/dlop/libdnnl.so.3"
# Every file is from 2020, since ninja never finishes with one that is ahead of that machine's clock.
DATE = 1_577_836_800


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        raise Error(f"{command[0]} failed:\n{done.stdout[-4000:]}{done.stderr}")
    return done.stdout


def members() -> Iterator[tuple[Path, Path]]:
    """Each file, and its place in the archive."""
    for name in output_of("git", "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            yield ROOT / name, Path(name)
    for name in COMMANDS:
        yield ROOT / "scripts/offline/start", Path(name)
    for record in (NATIVE / "conda-meta").glob("*.json"):
        package = json.loads(record.read_bytes())
        if package["name"] in NATIVE_PACKAGES:
            for name in package["files"]:
                # oneDNN goes as this build has adapted it, so that the other needs no LIEF.
                is_onednn = name.startswith("lib/libdnnl.so") and not (NATIVE / name).is_symlink()
                yield ADAPTED_ONEDNN if is_onednn else NATIVE / name, Path("build/native", name)
    policies = "auditwheel/policy/manylinux-policy.json"
    yield Path(auditwheel.__file__).parents[1] / policies, Path("build/carried", policies)
    package = Path(nanobind.__file__).parent
    for path in package.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            yield path, Path("build/carried/nanobind", path.relative_to(package))
    # Apart from the libraries that are linked, so that no build finds ccache's own C++ runtime.
    yield NATIVE / "bin/ccache", Path("build/carried/bin/ccache")
    for name, found in re.findall(r"(\S+) => (.+) \(0x", output_of("ldd", NATIVE / "bin/ccache")):
        if Path(found).resolve().is_relative_to(NATIVE.resolve()):
            yield Path(found).resolve(), Path("build/carried/lib", name)


def relocated(path: Path) -> bytes:
    """A file's content. conda writes the path of its prefix into some, where it would lead nowhere."""
    content, prefix = path.read_bytes(), os.fsencode(NATIVE)
    own_folder = {".cmake": "${CMAKE_CURRENT_LIST_DIR}", ".pc": "${pcfiledir}"}.get(path.suffix)
    if own_folder is None:
        return content.replace(prefix, b"/" * len(prefix))  # a binary must keep its length
    return content.replace(prefix, f"{own_folder}/{os.path.relpath(NATIVE, path.parent)}".encode())


def gpu_test_files() -> bytes:
    """Only these are collected there, since the others may import what that machine lacks."""
    listing = output_of("pytest", "--collect-only", "-q", "--full", "-m", "gpu")
    files = {line.partition("::")[0] for line in listing.splitlines() if "::" in line}
    return "".join(f"{file}\n" for file in sorted(files)).encode()


def add(archive: tarfile.TarFile, place: str | Path, content: bytes = b"", like: Path | None = None) -> None:
    entry = tarfile.TarInfo(str(place))
    entry.mtime, entry.mode = DATE, 0o755 if like and os.access(like, os.X_OK) else 0o644
    if like and like.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, str(like.readlink())
    else:
        entry.size = len(content)
    archive.addfile(entry, io.BytesIO(content))


def pack(target: Path) -> None:
    with scratch_beside(target) as scratch:
        packed = scratch / "bundle"
        # Listed first, so that a bundle in the checkout holds neither itself nor the last one.
        files = [each for each in members() if each[0] != target.resolve()]
        gzip = target.suffix in (".gz", ".tgz")
        with (
            tarfile.open(packed, "w:gz", compresslevel=6)
            if gzip
            else tarfile.open(packed, "w:xz", preset=1) as archive
        ):
            for path, place in files:
                add(archive, place, relocated(path), path)
            add(archive, "build/gpu-test-files", gpu_test_files())
            add(archive, "build/bundle-id", uuid.uuid4().hex.encode())
        packed.chmod(0o644)
        move_into_place(packed, target)


if __name__ == "__main__":
    try:
        pack(Path(sys.argv[1]))
    except (Error, OSError) as error:
        sys.exit(f"scripts/bundle: {error}")
