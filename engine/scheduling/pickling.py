"""Pickles that a worker can read, though it cannot import the caller's script or notebook."""

import inspect
import io
import pickle
from collections.abc import Callable, Mapping
from functools import _lru_cache_wrapper, cached_property, lru_cache
from types import GetSetDescriptorType, MemberDescriptorType, new_class
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import cloudpickle
import msgspec
from msgspec import Struct, StructMeta

_SETTINGS = ("frozen", "eq", "order", "dict", "weakref", "omit_defaults", "array_like", "tag")

# Like `sys.modules`, it makes a class one object however often it arrives.
_rebuilt: dict[int, type] = {}
# Not `id`, which a redefined class can inherit while a worker still remembers the old one.
_keys: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class LeftBehind(Struct, frozen=True):
    """Stands for the caller's own model or rows, which stay in the caller's process."""

    name: str


def pack(value: object, labels: Mapping[int, str] | None = None) -> bytes:
    """`labels` names, by their ids, the objects that are to stay behind."""
    with io.BytesIO() as file:
        (_Leaving(file, labels) if labels else _Pickler(file)).dump(value)
        return file.getvalue()


def unpack(packed: bytes) -> Any:
    return _Unpickler(io.BytesIO(packed)).load()


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Struct):
            return value.__reduce__()  # most of what is sent, so it skips cloudpickle's look-ups
        # cloudpickle adds attributes to an empty class, and a struct cannot gain fields that way.
        if isinstance(value, StructMeta) and _has_no_home(value):
            return _rebuild, (
                _keys.setdefault(value, uuid4().int),
                value.__name__,
                _fields(value),
                _definition(value),
            )
        if type(value) is cached_property:  # it holds a lock
            return cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is _lru_cache_wrapper and _has_no_home(value):  # else it goes by its name
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class _Leaving(_Pickler):
    def __init__(self, file: io.BytesIO, labels: Mapping[int, str]) -> None:
        super().__init__(file)
        self._labels = labels

    def persistent_id(self, value: object) -> str | None:
        return self._labels.get(id(value))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> LeftBehind:
        return LeftBehind(name)


def _cached(function: Callable[..., Any], settings: dict[str, Any]) -> Any:
    return lru_cache(**settings)(function)


def _has_no_home(kind: Any) -> bool:
    is_script = (
        kind.__module__ == "__main__"
        or kind.__module__ in cloudpickle.list_registry_pickle_by_value()
    )
    return is_script or "<locals>" in kind.__qualname__


def _fields(kind: Any) -> list[tuple[Any, ...]]:
    """The class's own, in the order in which it declares them."""
    known = {field.name: field for field in msgspec.structs.fields(kind)}
    return [
        (
            f.name,
            f.type,
            {"name": f.encode_name, "default": f.default, "default_factory": f.default_factory},
        )
        for f in map(known.get, inspect.get_annotations(kind))
        if f
    ]


def _definition(kind: Any) -> dict[str, Any]:
    namespace = {
        name: value
        for name, value in vars(kind).items()
        if not isinstance(value, MemberDescriptorType | GetSetDescriptorType)
        and not name.startswith(("__slots__", "__annotat", "__msgspec"))
    }
    return {
        **{name: getattr(kind.__struct_config__, name) for name in _SETTINGS},
        "bases": kind.__bases__,
        "namespace": namespace,
        "kw_only": not any(name in kind.__match_args__ for name, *_ in _fields(kind)),
    }


def _rebuild(key: int, title: str, fields: list[Any], definition: dict[str, Any]) -> type:
    if key not in _rebuilt:
        bases, body = definition.pop("bases"), definition.pop("namespace")
        body |= {name: msgspec.field(**rest) for name, _, rest in fields}
        body["__annotations__"] = {name: hint for name, hint, _ in fields}
        # Not `msgspec.defstruct`, which hides the definition from a base's metaclass.
        _rebuilt[key] = new_class(title, bases, definition, lambda ns: ns.update(body))
    return _rebuilt[key]
