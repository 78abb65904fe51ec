"""Turn a plugin's sources into a shared library, with the system's compiler."""

import os
import re
import shlex
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dlop._build import nvcc
from dlop._build.options import Options
from dlop._core.errors import Error

# Not resolved: in a source tree this file is a link, and the headers lie beside the link.
INCLUDE_DIR = Path(__file__).absolute().parents[1] / "include"

# No -march: a plugin runs on any machine of its architecture, and picks wider instructions at run time.
# -g1 keeps the lines that a crash's report needs. The last three let loops vectorise, and change no result.
_COMPILE_FLAGS = (
    "-O3",
    "-g1",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fopenmp-simd",
)
# Even at -Og, gdb cannot stop on some lines.
_DEBUG_FLAGS = ("-O0", "-g", "-fno-omit-frame-pointer")
# With any of their opposites, the linker adds code that turns on flush-to-zero in whatever loads the plugin.
_NO_FAST_MATH = ("-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations")
_LINK_FLAGS = ("-shared", "-Wl,--no-undefined", "-Wl,--no-undefined-version", "-Wl,--as-needed")
_EXPORTS = "{ global: dlop_plugin_entry; local: *; };\n"
# What to say before the compiler's own words, if they match.
_HINTS = {
    r"dlop_plugin_entry(: undefined version|' failed: symbol not defined)": (
        " a plugin needs DLOP_LIBRARY(name, lib) { ... }, or dlop_plugin_entry as lib_api.h declares it"
    ),
    r"(candidate|ignored).*one_function_and_not_a_template": (
        " compute<f>() and infer<f>() need one function, and not a template or an overloaded name. Write "
        "compute<f<float>>(), or choose the type within a plain function, with dlop::dispatch"
    ),
    r"no match(ing function)? for call.*simd::Vector<|no known conversion from '[^']*Vector<": (
        " a lambda of dlop::simd gets vectors. Take them as `auto`, and call dlop's functions on them "
        "with no std:: before the name, as in exp(v)"
    ),
}

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def _setting(name: str, default: str = "") -> list[str]:
    try:
        return shlex.split(os.environ.get(name, "").strip() or default)
    except ValueError as error:
        raise Error(f"cannot read ${name}: {error}") from None


@dataclass(frozen=True)
class Language:
    compiler_variable: str
    default_compiler: str
    flags_variable: str
    flags: tuple[str, ...]
    preprocessed_suffix: str | None  # None if the compiler cannot take preprocessed text

    def compiler(self) -> list[str]:
        return _setting(self.compiler_variable, self.default_compiler)

    def version(self) -> bytes:
        return _run([*self.compiler(), "--version"], "compile")

    def command(self, options: Options) -> list[str]:
        given, common = _setting(self.flags_variable), [*_COMPILE_FLAGS, *_DEBUG_FLAGS * options.debug]
        own = options.compile_flags(only_preprocessor=self is _CUDA)
        if self is _CUDA:
            common = nvcc.options(common, given) + ["-lineinfo"] * options.debug
        return [*self.compiler(), *common, *self.flags, *given, *own]


_C = Language(
    "CC", "cc", "CFLAGS", ("-std=gnu11", "-Wreturn-type", "-Werror=implicit-function-declaration"), ".i"
)
_CXX = Language("CXX", "c++", "CXXFLAGS", ("-std=gnu++17", "-fvisibility-inlines-hidden"), ".ii")
_CUDA = Language("CUDACXX", "nvcc", "CUDAFLAGS", ("-std=c++17", "--extended-lambda"), None)
_LANGUAGES = {".c": _C, ".cc": _CXX, ".cpp": _CXX, ".cxx": _CXX, ".cu": _CUDA}


@dataclass(frozen=True)
class Source:
    path: Path
    language: Language
    with_cuda: bool  # whether its plugin has .cu files built in
    options: Options


def _builds_cuda() -> bool:
    choice = os.environ.get("DLOP_CUDA", "").upper() or "AUTO"
    if choice not in ("ON", "OFF", "AUTO"):
        raise Error(f"$DLOP_CUDA must be ON, OFF or AUTO; got '{os.environ['DLOP_CUDA']}'")
    return choice == "ON" or (choice == "AUTO" and bool(_setting("CUDACXX") or shutil.which("nvcc")))


def find_sources(path: Path, options: Options) -> list[Source]:
    """The file itself, or the sources that lie directly in a folder: its .cu files only if there is nvcc."""
    if not path.exists():
        raise Error(f"cannot compile '{path}': there is no such file or folder")
    # An absolute path cannot be taken for an option, and a resolved one is one entry of the cache. A link to
    # a file is kept, since its name gives the language, and headers are looked for beside it.
    files = sorted(path.resolve().glob("[!.]*")) if path.is_dir() else [path.parent.resolve() / path.name]
    has_kernels = any(file.suffix == ".cu" for file in files)
    with_cuda = has_kernels and _builds_cuda()
    suffixes = _LANGUAGES.keys() - (set() if with_cuda else {".cu"})
    sources = [
        Source(file, _LANGUAGES[file.suffix], with_cuda, options) for file in files if file.suffix in suffixes
    ]
    if has_kernels and not sources:
        raise Error(
            f"cannot compile '{path}': it needs nvcc, on the PATH or in $CUDACXX, and no DLOP_CUDA=OFF"
        )
    if not sources:
        raise Error(
            f"cannot compile '{path}': expected a {', '.join(_LANGUAGES)} file, or a folder with some"
        )
    for source in sources:
        # GCC and Clang hand the bare name to their next stage, whatever path they were given.
        if source.path.name.startswith("@"):
            raise Error(
                f"cannot compile '{source.path}': compilers take @NAME for a file of options; rename it"
            )
    return sources


def _run(command: Sequence[str | Path], action: str) -> bytes:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise Error(
            f"cannot {action}: cannot run '{command[0]}' ({error.strerror}); "
            "install a compiler, or name one in $CC, $CXX or $CUDACXX"
        ) from None
    said = done.stderr.decode(errors="replace").rstrip()
    if done.returncode != 0:
        hint = next((text for pattern, text in _HINTS.items() if re.search(pattern, said)), "")
        raise Error(f"cannot {action}:{hint}\n{said}")
    if said:
        warnings.warn(said, stacklevel=1)
    return done.stdout


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(work, items))


def _translate(source: Source, *options: str | Path) -> bytes:
    options = ("-I", INCLUDE_DIR, *["-DDLOP_WITH_CUDA"] * source.with_cuda, *options)
    if source.language is _CUDA:
        nvcc.check_paths(each for each in (*options, *source.options.include_dirs) if isinstance(each, Path))
    return _run([*source.language.command(source.options), *options], f"compile '{source.path}'")


def preprocess(source: Source) -> bytes:
    passes = nvcc.PASSES if source.language is _CUDA else [()]
    return b"".join(_translate(source, "-E", *options, source.path) for options in passes)


def toolchain(sources: Sequence[Source]) -> bytes:
    """All that the plugin depends on besides its preprocessed sources."""
    languages, options = dict.fromkeys(source.language for source in sources), sources[0].options
    compilers = [(each.command(options), each.version()) for each in languages]
    linked = (
        _LINK_FLAGS,
        _EXPORTS,
        _setting("LDFLAGS"),
        options.link_flags(),
        options.hashes(_setting("LDFLAGS")),
    )
    return ascii((compilers, linked, os.uname().machine)).encode()


def build(sources: Sequence[Source], scratch: Path, preprocessed: Sequence[bytes] | None = None) -> Path:
    """Build in the empty folder `scratch`, from the sources' preprocessed text if that is given."""
    scratch = scratch.absolute()

    def compile_one(index: int) -> Path:
        source = sources[index]
        text = source.path
        if preprocessed is not None and source.language.preprocessed_suffix:
            text = scratch / f"{index}{source.language.preprocessed_suffix}"
            text.write_bytes(preprocessed[index])
        target = scratch / f"{index}.o"
        # Clang warns that preprocessed text has no use for -I.
        quiet = text is not source.path and b"clang" in source.language.version()
        _translate(source, *["-Qunused-arguments"] * quiet, "-c", text, "-o", target)
        if preprocessed is not None and text is source.path and preprocess(source) != preprocessed[index]:
            raise Error(f"cannot compile '{source.path}': it changed meanwhile")
        return target

    objects = in_parallel(compile_one, range(len(sources)))
    exports, plugin = scratch / "exports.map", scratch / "plugin.so"
    exports.write_text(_EXPORTS, encoding="ascii")
    linker = _CXX if any(source.language is not _C for source in sources) else _C
    options = [*_LINK_FLAGS, "-Xlinker", f"--version-script={exports}", *_setting("LDFLAGS")]
    options += [*sources[0].options.link_flags(), "-lm", "-ldl", "-lpthread", *_NO_FAST_MATH]
    if sources[0].with_cuda:
        options += nvcc.runtime_options(_CUDA.compiler()[-1])
    names = ", ".join(f"'{source.path}'" for source in sources)
    _run([*linker.command(sources[0].options), *objects, *options, "-o", plugin], f"link {names}")
    return plugin
