"""Benchmarks and adapters, found by name through entry points and imported when asked for."""

import sys
import traceback
from functools import cache, partial
from importlib.metadata import EntryPoints, entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.digests import digest
from engine.errors import InputError, describe, unknown

_PREFIX = "async_eval_engine."
_FILE_MODULE = "engine_benchmark_file_"


@cache
def _installed() -> EntryPoints:
    # One scan of site-packages serves every group.
    everything: Any = entry_points()
    groups = (group for group in everything.groups if group.startswith(_PREFIX))
    return EntryPoints(point for group in groups for point in everything.select(group=group))


@cache
def names(group: str) -> frozenset[str]:
    return frozenset(_installed().select(group=_PREFIX + group).names)


def load(group: str, name: str) -> Any:
    """Import one plug-in. This can take seconds, so call it off the event loop."""
    if group == "benchmarks" and is_file_reference(name):
        return _load_from_file(name)
    return _load_entry_point(group, name)


@cache
def _load_entry_point(group: str, name: str) -> Any:
    if name not in names(group):
        raise unknown(group.removesuffix("s").replace("_", " "), name, names(group))
    point = _installed().select(group=_PREFIX + group)[name]
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"the plug-in {name} = {point.value} cannot be loaded: {error}") from error


def is_file_reference(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def source_of(plugin: type) -> str | None:
    """`FILE.py:NAME` for a class that was loaded from a file."""
    if not plugin.__module__.startswith(_FILE_MODULE):
        return None
    return f"{sys.modules[plugin.__module__].__file__}:{plugin.__name__}"


def load_function(reference: str) -> Any:
    """The function that `FILE.py:NAME` names."""
    if not is_file_reference(reference):
        raise InputError(f"a function is written FILE.py:NAME, not {reference!r}")
    file, module, name = _split(reference)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        own = [k for k, v in functions.items() if getattr(v, "__module__", "") == module.__name__]
        choices = f"it has: {', '.join(own)}" if own else "it has none"
        raise InputError(f"write {file}.py:NAME, where NAME is a function in the file; {choices}")
    return functions[name]


def function_name(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _split(reference: str) -> tuple[str, ModuleType, str]:
    file, _, name = reference.rpartition(".py")
    if not (path := Path(f"{file}.py").expanduser().resolve()).is_file():
        raise InputError(f"{file}.py: no such file")
    return file, _import_file(path), name.removeprefix(":")


def _load_from_file(reference: str) -> Any:
    file, module, name = _split(reference)
    classes = {key: value for key, value in vars(module).items() if _is_benchmark(value)}
    own = [key for key, value in classes.items() if value.__module__ == module.__name__]
    if name not in classes:
        choices = f"it has: {', '.join(own)}" if own else "it has no subclass of Benchmark"
        raise InputError(f"write {file}.py:NAME, where NAME is a benchmark in the file; {choices}")
    return classes[name]


def _is_benchmark(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "evaluate") and hasattr(value, "needs")


@cache
def _import_file(path: Path) -> ModuleType:
    """As Python runs a script, with the modules beside it importable, but not as `__main__`."""
    import cloudpickle

    spec = spec_from_file_location(_FILE_MODULE + digest(str(path))[:8], path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f":{frames[-1].lineno}" if frames else ""
        raise InputError(f"{path}{line}: {describe(error)}") from error
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by this name
    return module


def name_of(group: str, plugin: type) -> str:
    """The name under which a class is registered, or its own name if it is not."""
    return _registered(group, plugin) or plugin.__name__


def installed_base(group: str, plugin: type) -> str | None:
    """For a class that is not registered, the name of the nearest base that is."""
    own, *bases = (_registered(group, each) for each in plugin.__mro__)
    return None if own else next(filter(None, bases), None)


def _registered(group: str, plugin: type) -> str | None:
    path = f"{plugin.__module__}:{plugin.__qualname__}"
    return min(_installed().select(group=_PREFIX + group, value=path).names, default=None)


def require_extra(extra: str, *modules: str, otherwise: str = "") -> None:
    """Refuse in one line, with the command to install it, if an extra's module is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise InputError(
                f'{module} is not installed: run pip install ".[{extra}]" in a clone of the engine'
                + (otherwise and f", or {otherwise}")
            )
