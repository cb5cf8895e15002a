"""The user's function: how it is found, which columns it takes, and what it may return."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, SupportsFloat

import anyio
import msgspec

from engine import plugins
from engine.api.ports import Ports
from engine.datasets.rows import Row, as_plain, is_null
from engine.errors import InputError, ItemError, OverLimit, describe

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Function:
    def __init__(self, function: Callable[..., Any] | str) -> None:
        if not callable(function) or isinstance(function, type):
            raise InputError(f"`function` is a function, or FILE.py:NAME, not {function!r}")
        self.name = plugins.function_name(function)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise InputError(f"the parameters of `{self.name}` are filled by name: leave out `/`")
        named = [each for each in parameters if each.kind in _BY_NAME]
        self.names = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._types = {p.name: kind for p in named if (kind := _type_of(p.annotation))}
        self._function = function

    def arguments_in(self, row: Row[Any], fields: Mapping[str, Any]) -> dict[str, Any]:
        """A null leaves a parameter at its default. Its annotation gives a table's text a type."""
        given = {
            name: value
            for name, value in fields.items()
            if (self.takes_all or name in self.names)
            and not (name in self.names and is_blank(value, row.all_text))
        }
        for name in given.keys() & self._types if row.all_text else ():
            try:
                given[name] = msgspec.convert(given[name], self._types[name], strict=False)
            except msgspec.ValidationError as error:
                raise row.error(f"`{name}`: {error}") from None
        return given

    async def call(self, arguments: dict[str, Any], ports: Ports, timeout: float) -> float | None:
        """Raises `ItemError` if it fails, overruns or returns what is no number."""
        try:
            if not self.is_async:
                return await ports.compute(self, arguments, timeout=timeout)
            with anyio.move_on_after(timeout):
                return await self._call_here(arguments)
            raise OverLimit(f"it took over {timeout:g} s")
        except OverLimit as limit:
            raise OverLimit(f"`{self.name}` was ended: {limit}") from None

    def __call__(self, arguments: dict[str, Any]) -> float | None:
        """In a worker process."""
        try:
            value = self._function(**arguments)
            value = asyncio.run(value) if inspect.iscoroutine(value) else value
        except MemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - it fails its row
            raise self._failure(error) from None
        return self._as_number(value)

    async def _call_here(self, arguments: dict[str, Any]) -> float | None:
        try:  # on a copy, as the row is also another sample's, and a worker would have one
            value = await self._function(**copy.deepcopy(arguments))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it fails its row
            raise self._failure(error) from None
        return self._as_number(value)

    def _failure(self, error: BaseException) -> ItemError:
        _, *frames = traceback.extract_tb(error.__traceback__)
        place = f" at line {frames[0].lineno}" if frames else ""
        return ItemError(f"`{self.name}` raised{place}: {describe(error)}")

    def _as_number(self, value: object) -> float | None:
        plain = as_plain(value) if hasattr(value, "tolist") else value
        if plain is None:
            return None
        with suppress(OverflowError, TypeError):
            if isinstance(plain, SupportsFloat) and math.isfinite(number := float(plain)):
                return number
        shown = plain if isinstance(plain, float) else f"a {type(plain).__name__}"
        raise ItemError(f"`{self.name}` returned {shown}, and not a bool, a finite number or None")


def is_blank(value: object, is_from_table: bool) -> bool:
    return is_null(value) or (is_from_table and value == "")


def _type_of(annotation: object) -> type | None:
    name = getattr(annotation, "__name__", None) or str(annotation).removesuffix(" | None")
    return {"int": int, "float": float, "bool": bool}.get(name)
