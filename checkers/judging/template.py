"""A Jinja template that can read a row and nothing else."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
from jinja2 import nodes

from checkers.judging.limited_jinja import LimitedEnvironment
from engine.api.models import Message
from engine.datasets.sources import MAX_LINE
from engine.errors import InputError, describe
from engine.files import read_text

log = logging.getLogger("engine")

_SPACED_NAME = re.compile(r"\{\{ *(\w+(?: \w+)+) *\}\}")

_FILE_NAME = re.compile(r"(?=[!-~]+$)(.*[\w.~][/\\].+|.+\.[A-Za-z]\w*)")  # but not /no_think


def text_or_file(written: str | os.PathLike[str]) -> str:
    """The text itself, or the content of the file that it names. A missing file is an error."""
    if isinstance(written, str) and not (_FILE_NAME.fullmatch(written) or os.path.isfile(written)):
        return written
    return read_text(written).strip()


def system_message(written: str | os.PathLike[str] | None) -> list[Message]:
    """The turns that open a request: the message in `written` or its file, or none."""
    return [Message("system", text_or_file(written))] if written else []


class _AnyCase(dict[str, Any]):
    """A row whose columns are found in any case, such as `Prompt`. An exact name comes first."""

    def __missing__(self, name: object) -> Any:
        for written, value in self.items():
            if str(written).casefold() == str(name).casefold():
                return value
        raise KeyError(name)


class _Plain(NamedTuple):
    """A template of only wording and names, as most are. `%` is several times as fast as Jinja."""

    wording: str
    names: list[str]

    @classmethod
    def of(cls, tree: nodes.Template) -> "_Plain | None":
        wording, names = "", []
        for statement in tree.body:
            for node in statement.nodes if isinstance(statement, nodes.Output) else [statement]:
                if isinstance(node, nodes.TemplateData):
                    wording += node.data.replace("%", "%%")
                elif isinstance(node, nodes.Name):
                    wording += "%s"
                    names.append(node.name)
                else:
                    return None
        return cls(wording, names)

    def render(self, row: Mapping[str, Any]) -> str | None:
        """`None` unless the row has a text for each name, and all are well within the limits."""
        texts: tuple[Any, ...] = tuple(map(row.get, self.names))
        is_plain = set(map(type, texts)) == {str} and sum(map(len, texts)) <= MAX_LINE
        return self.wording % texts if is_plain else None


class Template:
    def __init__(self, written: str, rows_are_tried: bool = False) -> None:
        """`written` is the template itself if it has a placeholder, and otherwise its file.

        If `rows_are_tried` before they are paid for, a fault in a branch is only a warning here.
        """
        self._rows_are_tried = rows_are_tried
        is_inline = "{" in written
        self.source = written if is_inline else read_text(written)
        name = "the template" if is_inline else written
        if "{{" not in self.source:
            raise InputError(f"{name} shows nothing of a row; write a field as {{{{ name }}}}")
        self._environment = LimitedEnvironment()
        try:
            tree = self._environment.parse(self.source)
            self._check(tree, name)
            self._plain = _Plain.of(tree)
            self._template = self._environment.prepare(tree)
            self.names = jinja2.meta.find_undeclared_variables(tree)
        except RecursionError:
            raise InputError(f"{name} is nested too deeply") from None
        except jinja2.TemplateSyntaxError as error:
            spaced = _SPACED_NAME.search("".join(self.source.split("\n")[error.lineno - 1 :][:1]))
            advice = f'; for a column of that name, write row["{spaced[1]}"]' if spaced else ""
            raise InputError(f"{name}:{error.lineno}: {error.message}{advice}") from None

    def _check(self, tree: nodes.Template, name: str) -> None:
        try:
            self._environment.check(tree)
        except jinja2.TemplateSyntaxError as error:
            if not self._rows_are_tried:
                raise
            place = f"{name}:{error.lineno}"
            log.warning("%s: %s, so a row that reaches this line is refused.", place, error.message)

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        return Template, (self.source, self._rows_are_tried)

    def render(self, row: Mapping[str, Any], origin: str) -> str:
        if self._plain and (text := self._plain.render(row)) is not None:
            return text
        try:
            return self._environment.render(self._template, self._names_in(row))
        except jinja2.UndefinedError as error:
            fields = ", ".join(row)
            raise InputError(f"{origin}: in the template, {error}; the row has: {fields}") from None
        except Exception as error:  # noqa: BLE001 - a template can raise anything
            raise InputError(f"{origin}: the template failed: {describe(error)}") from None

    def _names_in(self, row: Mapping[str, Any]) -> dict[str, Any]:
        fields = _AnyCase(row)
        names = {"row": fields, **row}
        for name in self.names.difference(names):
            with suppress(KeyError):
                names[name] = fields[name]
        return names
