"""Digests of what makes a result, besides its data: the code, and a local model's files."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

from xxhash import xxh3_64_hexdigest

from engine.digests import digest

_CONSTANTS = (str, bytes, int, float, complex, type(None))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OURS = ("engine", "checkers")


def code_digest(*roots: object) -> str:
    """Differs whenever the code of these classes and functions may behave differently.

    Installed code is known by the files of its package. The user's own is known by its file, by
    the files that this imports from, and by what is in memory, as a notebook has no file.
    """
    walk = _Walk()
    for root in roots:
        walk.add_root(root)
    return digest(sorted(walk.parts))[:16]


class _Walk:
    def __init__(self) -> None:
        self.parts: set[str] = set()
        self._seen: dict[int, object] = {}

    def add_root(self, root: object) -> None:
        is_code = isinstance(root, type | FunctionType | MethodType | partial)
        for each in root.__mro__ if isinstance(root, type) else (root, type(root))[: 2 - is_code]:
            if (module := _module_of(each)) and not _is_users(module):
                self.parts.add(_package_digest(module))
            self._add("", each)

    def _add(self, name: str, value: object) -> None:
        if isinstance(value, _CONSTANTS):
            self.parts.add(f"{name}={value!a}")
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for inner_name, inner in self._parts_of(name, value):
                self._add(inner_name, inner)

    def _parts_of(self, name: str, value: object) -> Iterable[tuple[str, object]]:
        match value:
            case tuple():
                return ((f"{name}[{place}]", each) for place, each in enumerate(value))
            case frozenset():
                return ((name, each) for each in value)
            case dict():  # such as a table of weights. Lists and sets more often collect things.
                return ((f"{name}[{k!a}]", v) for k, v in list(value.items()) if type(k) is str)
            case partial():
                return [(name, (value.func, value.args, value.keywords))]
            case MethodType() | staticmethod() | classmethod():
                return [(name, value.__func__)]
            case property() | cached_property():
                return [(name, getattr(value, "fget", None) or getattr(value, "func", None))]
            case CodeType():
                return [(f"{name}()", (value.co_code, value.co_names, value.co_consts))]
        if not ((module := _module_of(value)) and _is_users(module)):
            return ()
        return [("", module), *self._definition(value)]

    def _definition(self, value: object) -> Iterator[tuple[str, object]]:
        if isinstance(value, ModuleType):
            if (file := getattr(value, "__file__", None)) and os.path.isfile(file):
                yield "", _file_digest(Path(file))
                modules = map(_module_of, list(vars(value).values()))
                yield from (("", module) for module in modules if module)
        elif isinstance(value, FunctionType):
            name = value.__qualname__
            yield name, (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield from ((n, value.__globals__.get(n)) for n in _names_in(value.__code__))
            for variable, cell in zip(
                value.__code__.co_freevars, value.__closure__ or (), strict=True
            ):
                with suppress(ValueError):  # it is not assigned yet
                    yield f"{name}.{variable}", cell.cell_contents
        elif isinstance(value, type):
            own = ((n, v) for n, v in list(vars(value).items()) if not _is_bookkeeping(n, v))
            yield from ((f"{value.__qualname__}.{name}", each) for name, each in own)


def _is_bookkeeping(name: str, value: object) -> bool:
    return (name.startswith("__") and not isinstance(value, FunctionType)) or "annotate" in name


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _module_of(value: object) -> ModuleType | None:
    if isinstance(value, ModuleType):
        return value
    owner = value if isinstance(value, type | FunctionType) else type(value)
    return inspect.getmodule(owner) or sys.modules.get("__main__")


def _is_users(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    is_installed = (getattr(module, "__file__", None) or "").startswith(_LIBRARIES)
    return module.__name__ == "__main__" or not (
        is_installed or package in _OURS or package in sys.stdlib_module_names
    )


@cache
def _package_digest(module: ModuleType) -> str:
    """Of the package that the module is in. For one of ours, of all that it can score with."""
    package, *inner = module.__name__.split(".")
    if not (file := getattr(module, "__file__", None)) or package in sys.stdlib_module_names:
        return ""
    folder = Path(sys.modules[package].__file__ or file).parent
    if package in _OURS and inner:
        folder /= inner[0]
    files = sorted(folder.rglob("*.py")) if module.__package__ else [Path(file)]
    return digest(list(map(_file_digest, files)))


@cache
def _file_digest(path: Path) -> str:
    """Read once, as a process goes on running the code that it imported."""
    return xxh3_64_hexdigest(path.read_bytes())


def files_digest(names: Iterable[str]) -> str:
    """Of those names that are files or folders, by their sizes and times. Weights are large."""
    found = []
    for name in filter(None, names):
        with suppress(OSError, ValueError, RuntimeError):
            path = Path(name).expanduser()
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                if file.is_file():
                    found.append((file.name, file.stat().st_size, file.stat().st_mtime_ns))
    return digest(found)[:16] if found else ""
