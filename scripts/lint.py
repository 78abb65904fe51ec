"""Run clang-format, clang-tidy, ruff and mypy on the named files, or on all that git knows."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/dev"
NATIVE_SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
# Sources that CMake does not list are plugins, which tests compile as users do.
PLUGIN_FLAGS = {".c": ["-std=gnu11"], ".cpp": ["-std=gnu++17"]}


def tracked_files() -> list[Path]:
    listing = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    return [ROOT / name for name in listing.split("\0") if (ROOT / name).is_file()]


def tidy_commands(files: list[Path]) -> list[list[str | Path]]:
    database = json.loads((BUILD / "compile_commands.json").read_text(encoding="utf-8"))
    built = {Path(entry["file"]) for entry in database}
    tidy: list[str | Path] = ["clang-tidy", "--quiet", "--exclude-header-filter=.*/build/.*"]
    commands = []
    for file in files:
        if file.suffix not in PLUGIN_FLAGS:
            continue
        if file in built:
            commands.append([*tidy, "-p", BUILD, "--extra-arg=-w", file])
        elif not file.is_relative_to(
            ROOT / "src"
        ):  # in src/, it is a back end that this machine cannot build
            headers: list[str | Path] = ["-I", ROOT / "include", "-isystem", ROOT / "build/native/include"]
            commands.append([*tidy, file, "--", *PLUGIN_FLAGS[file.suffix], *headers])
    return commands


def passes(command: list[str | Path]) -> bool:
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        print(done.stdout, flush=True)
    return done.returncode == 0


def main() -> int:
    files = [Path(name).resolve() for name in sys.argv[1:]] or tracked_files()
    native = [file for file in files if file.suffix in NATIVE_SUFFIXES]
    python = [file for file in files if file.suffix in {".py", ".pyi"}]
    commands: list[list[str | Path]] = []
    if python:
        commands += [["mypy"], ["ruff", "check", *python], ["ruff", "format", "--check", *python]]
    if native:
        commands += [["clang-format", "--dry-run", "--Werror", *native], *tidy_commands(native)]
    print(f"lint: running {len(commands)} checks", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, commands)).count(False)
    print(f"lint: {failures} found faults" if failures else "lint: clean")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
