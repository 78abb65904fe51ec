"""A plugin as a Python module, and the libraries that this process has loaded."""

import operator
import os
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from dlop import _native
from dlop._core.errors import ArgumentError, Error
from dlop._core.op import Op

by_address: dict[int, "Library"] = {}


class Library(ModuleType):
    """A loaded plugin, whose attributes are its ops. `lib[name]` gives one too, and iterating gives all.

    `in` accepts an op or a name. The library's own attributes are only `__name__` and `__file__`, so that an
    op may have any name.
    """

    __module__ = "dlop.library"
    __file__: str

    def __init__(self, info: "_native.Library") -> None:
        super().__init__(info["name"], f"A dlop library with {len(info['ops'])} ops.")
        self.__file__ = info["path"]
        self.__abi_needed__ = info["abi_needed"]
        self.__address__ = info["address"]
        self.__ops__ = {op.__name__: op for op in (Op(handle, self) for handle in info["ops"])}
        self.__all__ = [name for name in self.__ops__ if not (name.startswith("__") and name.endswith("__"))]
        for name in self.__all__:
            setattr(self, name, self.__ops__[name])

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Op: ...

    def __getitem__(self, name: str) -> Op:
        if name not in self.__ops__:
            raise ArgumentError(f"{self.__name__} has no op {name!r}; it has {', '.join(self.__ops__)}")
        return self.__ops__[name]

    def __iter__(self) -> Iterator[Op]:
        return iter(self.__ops__.values())

    def __contains__(self, item: object) -> bool:
        return item._library is self if isinstance(item, Op) else item in self.__ops__

    def __twins_of__(self, op: Op) -> "Library | None":
        info = _native.twin(op._handle, self.__name__)
        return None if info is None else _Twins(info, op)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the plugin's file, which must be at the same path wherever it is read."""
        return _unpickle, (self.__file__,)

    def __repr__(self) -> str:
        return f"<dlop library {self.__name__} from {self.__file__!r}: {', '.join(self.__ops__)}>"


class _Twins(Library):
    """What the host derives from a generated op, in memory."""

    def __init__(self, info: "_native.Library", source: Op) -> None:
        super().__init__(info)
        self.__source__ = source

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.attrgetter("_twin._library"), (self.__source__,)


def find_op(library: Library, name: str) -> Op | None:
    """An op of the library, or one that is derived from those, such as `softmax_backward_twin_tangent`."""
    if name in library:
        return library[name]
    source_name, marker, _ = name.rpartition("_twin")
    source = find_op(library, source_name) if marker else None
    twin = source and source._twin
    return twin._library[name] if twin and name in twin._library else None


def source_of(op: Op) -> Op | None:
    """The op whose twin `op` is, or belongs to."""
    return op._library.__source__ if isinstance(op._library, _Twins) else None


def checked_path(path: str | os.PathLike[str], function: str) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path) or not os.fspath(path):
        raise ArgumentError(f"{function}: 'path' must be a path; got {path!r}")
    return os.fsdecode(path)


def load_file(path: str | os.PathLike[str], replace: bool) -> Library:
    info = _native.load(os.fsencode(path), replace)
    return by_address.get(info["address"]) or by_address.setdefault(info["address"], Library(info))


def _unpickle(path: str) -> Library:
    loaded = (lib for lib in reversed(by_address.values()) if lib.__file__ == path)
    return next(loaded, None) or load_file(path, replace=True)


def load(path: str | os.PathLike[str]) -> Library:
    """Load a compiled plugin, which runs its code. Loading the same file again gives the same library."""
    return load_file(checked_path(path, "load"), replace=False)


def compile(
    path: str | os.PathLike[str],
    *,
    debug: bool = False,
    flags: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    libraries: Iterable[str | os.PathLike[str]] = (),
) -> Library:
    """Compile a C, C++ or CUDA file, or all those in a folder, and load the plugin.

    The plugin is cached. After you edit a source file, `compile` returns the new code, and the ops that you
    already hold keep running the old code.

    `debug` adds symbols, and checks the indices of typed views. `flags` go to the compiler and the linker.
    `include_dirs` are folders of headers. Each of `libraries` is a name, as for `-l`, or the path of a file.
    """
    from dlop._build.cache import cached_plugin
    from dlop._build.options import Options

    source = checked_path(path, "compile")
    plugin = cached_plugin(source, Options(debug, flags, include_dirs, libraries))
    try:
        return load_file(plugin, replace=True)
    except Error as error:
        raise type(error)(str(error).replace(str(plugin), source, 1)) from None
