"""Jinja's sandbox, with limits on the time and the memory that one rendering may take.

Templates run on the event loop, where one that never ended would stop every run.
"""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import wraps
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.datasets.rows import is_null
from engine.datasets.sources import MAX_LINE
from engine.errors import InputError

_MOST_SECONDS = 1.0
_MOST_BITS = _WIDEST = 100_000
_FILTERS_WITH_A_WIDTH = ("center", "indent", "batch", "slice", "round", "tojson")
_METHODS_WITH_A_WIDTH = ("center", "ljust", "rjust", "zfill", "expandtabs")
_WIDE_FIELD = r"(?:%(?:\(\w*\))?|\{[^{}]{0,40}:)[-+ #<>^=.]{0,3}\d{7}"
_OTHER_FILES = (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)


class _Usage(threading.local):
    deadline: float | None = None
    """Set at the first step, in CPU time, so that a busy machine fails no template."""
    printed = 0


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, finalize=self._printed, optimized=False)
        self._usage = _Usage()
        self.globals["lipsum"] = _lipsum
        for name in _FILTERS_WITH_A_WIDTH:
            self.filters[name] = _with_limited_width(self.filters[name])
        self.filters |= {"format": _format, "_timed": self._timed, "_small": _small}
        self.filters |= {"default": _default, "d": _default}

    def check(self, tree: nodes.Template) -> None:
        """Raises `TemplateSyntaxError` for what would fail in any branch, once a row took it."""
        for node in tree.find_all(_OTHER_FILES):
            raise jinja2.TemplateSyntaxError("a template can read no file", node.lineno)
        for kind, known in ((nodes.Filter, self.filters), (nodes.Test, self.tests)):
            for use in tree.find_all(kind):
                if use.name not in known:
                    problem = f"there is no {kind.__name__.lower()} `{use.name}`"
                    raise jinja2.TemplateSyntaxError(problem, use.lineno)

    def prepare(self, tree: nodes.Template) -> jinja2.Template:
        """Put the limits in."""
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "_timed")
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _filtered(assignment.node, "_small")
        template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        template.globals = dict(template.globals)  # a ChainMap, which every rendering would copy
        return template

    def render(self, template: jinja2.Template, names: dict[str, Any]) -> str:
        self._usage.deadline, self._usage.printed = None, 0
        return _small(template.render(names))  # type: ignore[no-any-return]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._check_time()
        if getattr(function, "__name__", "") in _METHODS_WITH_A_WIDTH:
            _check_widths(args)
        return super().call(context, function, *map(_small, args), **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _check_fields(left)
        elif isinstance(left, int) and isinstance(right, int) and operator != "%":
            bits = left.bit_length()
            _check_size(bits * right if operator == "**" else bits + right.bit_length(), _MOST_BITS)
        elif operator == "*":
            repeated, times = (left, right) if isinstance(left, Sized) else (right, left)
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_size(len(repeated) * times, MAX_LINE)
        return super().call_binop(context, operator, left, right)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if formatter := super().wrap_str_format(value):
            _check_fields(value.__self__)
        return formatter

    def _timed(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            self._check_time()
            yield value

    def _check_time(self) -> None:
        now = time.thread_time()
        if self._usage.deadline is None:
            self._usage.deadline = now + _MOST_SECONDS
        elif now > self._usage.deadline:
            raise InputError(f"it is over the limit of {_MOST_SECONDS:g} s for one row")

    def _printed(self, value: object) -> object:
        if isinstance(value, str):
            self._usage.printed += len(value)
            _check_size(self._usage.printed, 4 * MAX_LINE)
        elif is_null(value):
            raise jinja2.UndefinedError("a field that it prints is null")
        elif isinstance(value, BuiltinMethodType):  # Jinja finds a method before a field
            name = value.__name__
            raise jinja2.UndefinedError(f'`.{name}` is a method; write ["{name}"] for a field')
        return value


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _small(value: Any) -> Any:
    if isinstance(value, str | list):
        _check_size(len(value), 2 * MAX_LINE)
    return value


def _with_limited_width(function: Callable[..., Any]) -> Callable[..., Any]:
    first = 2 if hasattr(function, "jinja_pass_arg") else 1

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        _check_widths((*args[first:], *kwargs.values()))
        return function(*args, **kwargs)

    return limited


def _lipsum(n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> str:
    _check_widths([n, n * max])
    return jinja2.utils.generate_lorem_ipsum(n, html, min, max)


def _format(text: object, *args: Any, **kwargs: Any) -> str:
    _check_fields(str(text))
    return jinja2.filters.do_format(str(text), *args, **kwargs)


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    """Also for a null, which is how a table says that a row lacks a field."""
    if is_null(value):
        return default_value
    return jinja2.filters.do_default(value, default_value, boolean)


def _check_fields(text: str) -> None:
    if re.search(_WIDE_FIELD, text):
        raise InputError("it pads a value past the limit on size")


def _check_widths(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, int):
            _check_size(abs(value), _WIDEST)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError("it makes a value that is over the limit on size")
