"""Digests of what makes a result, besides its data: the code, and a local model's files."""

import ast
import inspect
import os
import re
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
_IMPORTED_CHECKERS = re.compile(rb"^ *from checkers\.(\w+)", re.MULTILINE)
_ENGINE = Path(__file__).parents[1]
_READS_REPLIES = (
    "api/chat_benchmark.py",
    "api/models.py",
    "api/reasoning.py",
    "running/replies.py",
)


def code_digest(*roots: object) -> str:
    """Differs whenever the code of these classes and functions may behave differently.

    Installed code is known by the files of its package. The user's own is known by its file, by
    the files that this imports, and by what is in memory, as a notebook has no file. In doubt the
    digest differs, which costs a replay and no call.
    """
    walk = _Walk()
    for root in roots:
        walk.add_root(root)
    return digest(sorted(walk.parts))[:16]


class _Walk:
    def __init__(self) -> None:
        self.parts: set[str] = set()
        self._seen: dict[int, object] = {}
        self._has_file = True

    def add_root(self, root: object) -> None:
        is_code = isinstance(root, type | FunctionType | MethodType | partial)
        for each in root.__mro__ if isinstance(root, type) else (root, type(root))[: 2 - is_code]:
            if (module := _module_of(each)) and not _is_users(module):
                self.parts.add(_package_digest(module))
            elif not hasattr(module, "__file__"):
                self._has_file = False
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
            case dict() if type(value) is dict:  # such as a table of weights
                return ((f"{name}[{k!a}]", v) for k, v in list(value.items()) if type(k) is str)
            case list() | set() if (
                not self._has_file
            ):  # a file shows them before they collect things
                return [(name, tuple(value) if isinstance(value, list) else frozenset(value))]
            case re.Pattern():
                return [(name, (value.pattern, value.flags))]
            case _ if callable(value) and not isinstance(value, type) and _wrapped(value):
                return [(name, _wrapped(value)), *self._definition(value)]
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
        is_data = not (self._has_file or isinstance(value, type | FunctionType | ModuleType))
        state = [(name, (type(value), getattr(value, "__dict__", None)))] if is_data else []
        return [("", module), *self._definition(value), *state]

    def _definition(self, value: object) -> Iterator[tuple[str, object]]:
        if isinstance(value, ModuleType):
            if (file := getattr(value, "__file__", None)) and os.path.isfile(file):
                yield from (("", _file_digest(each)) for each in _with_imports(Path(file)))
                modules = map(_module_of, list(vars(value).values()))
                yield from (("", module) for module in modules if module)
        elif isinstance(value, FunctionType) and _is_users(_module_of(value) or sys):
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


def _wrapped(function: object) -> object:
    """What a decorator such as `lru_cache` was given."""
    return inspect.getattr_static(function, "__wrapped__", None)


def _with_imports(file: Path) -> set[Path]:
    found, waiting = set[Path](), [file]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += _imported_by(each)
    return found


@cache
def _imported_by(file: Path) -> list[Path]:
    """The user's files that it names, also within functions, which may not have run yet."""
    roots = [Path(each) for each in sys.path if not each.startswith(_LIBRARIES)]
    stems = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
                names = {start, *(f"{start}.{alias.name}".strip(".") for alias in node.names)}
                stems += [
                    root / name.replace(".", "/")
                    for name in names
                    if name and (level or name.partition(".")[0] not in _OURS)
                    for root in (file.parents[level - 1 : level] if level else roots)
                ]
    files = (each for stem in stems for each in (stem.with_suffix(".py"), stem / "__init__.py"))
    return [each.resolve() for each in files if os.path.isfile(each)]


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
    file = getattr(module, "__file__", None)
    if not file or package in sys.stdlib_module_names or package == "msgspec":
        return ""
    folder = Path(sys.modules[package].__file__ or file).parent
    if package == "engine":
        is_chat = Path(file) == _ENGINE / _READS_REPLIES[0]
        files = [_ENGINE / name for name in _READS_REPLIES if is_chat]
    elif package == "checkers":
        files = _checkers_files(folder, inner[0])
    else:
        files = sorted(folder.rglob("*.py")) if module.__package__ else [Path(file)]
    return digest(list(map(_file_digest, files)))


@cache
def _checkers_files(root: Path, name: str) -> list[Path]:
    """Those of one benchmark's package, and of the shared ones that it imports."""
    own = set((root / name).rglob("*.py"))
    imported = {each.decode() for f in own for each in _IMPORTED_CHECKERS.findall(f.read_bytes())}
    return sorted(own.union(*(_checkers_files(root, each) for each in imported - {name})))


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
                if file.is_file() and file.suffix != ".md" and file.name[0] != ".":
                    found.append((file.name, file.stat().st_size, file.stat().st_mtime_ns))
    return digest(found)[:16] if found else ""
