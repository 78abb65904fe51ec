"""Archive the sources with the libraries that a GPU machine may lack: DLPack, fmt, oneDNN and nanobind."""

import io
import json
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

import nanobind

from dlop._errors import Error
from dlop._files import move_into_place, scratch_beside

ROOT = Path(__file__).resolve().parents[2]
NATIVE = ROOT / "build/native"
NATIVE_PACKAGES = ("dlpack", "fmt", "onednn")
ENTRY_POINTS = ("run-gpu-tests", "run-gpu-bench")


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def members() -> Iterator[tuple[Path, Path]]:
    """Each file, and its place in the archive."""
    for name in output_of("git", "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            yield ROOT / name, Path(name)
    for name in ENTRY_POINTS:
        yield ROOT / "scripts/offline" / name, Path(name)
    for record in (NATIVE / "conda-meta").glob("*.json"):
        package = json.loads(record.read_bytes())
        if package["name"] in NATIVE_PACKAGES:
            yield from ((NATIVE / name, Path("build/native", name)) for name in package["files"])
    yield Path(nanobind.__file__).parent, Path("build/carried/nanobind")


def gpu_test_files() -> bytes:
    """Only these are collected there, since the others may import what that machine lacks."""
    listing = output_of("pytest", "--collect-only", "-q", "--full", "-m", "gpu")
    files = {line.partition("::")[0] for line in listing.splitlines() if "::" in line}
    return "".join(f"{file}\n" for file in sorted(files)).encode()


def pack(target: Path) -> None:
    with scratch_beside(target) as scratch:
        packed = scratch / "bundle"
        gzip = target.suffix in (".gz", ".tgz")
        with (
            tarfile.open(packed, "w:gz", compresslevel=6)
            if gzip
            else tarfile.open(packed, "w:xz", preset=1) as archive
        ):
            for path, place in members():
                archive.add(path, place)
            files, entry = gpu_test_files(), tarfile.TarInfo("build/gpu-test-files")
            entry.size = len(files)
            archive.addfile(entry, io.BytesIO(files))
        packed.chmod(0o644)
        move_into_place(packed, target)


if __name__ == "__main__":
    try:
        pack(Path(sys.argv[1]))
    except (Error, OSError) as error:
        sys.exit(f"scripts/bundle: {error}")
