"""A judge's rubric: what is asked about a row, how the verdict is read, and what it earns."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from checkers.conversations.columns import column_of
from checkers.conversations.messages import as_text
from checkers.judge import checklist
from checkers.judging.template import Template, system_message
from checkers.judging.verdicts import Choices, Kind, Scale
from engine.api.models import Completion, Message
from engine.digests import digest
from engine.errors import InputError, unknown

if TYPE_CHECKING:
    from checkers.judging.structured import Structured

File = str | PathLike[str]

_RANGE = re.compile(r"(-?\d+(?:\.\d+)?) *(?:,|-|\.\.|:| ) *(-?\d+(?:\.\d+)?)")
_ROLES = {"prompt": "user", "response": "assistant"}
_JINJA_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_USED_AS_A_LIST = (
    r"\b{0}\s*(\[\s*-?\d+\s*\]|\.\d|\|\s*(first|last|map|selectattr|rejectattr|tojson)\b)"
    r"|\bfor\b.*\bin\s+{0}\b"
)


class Rubric:
    """Takes `Judge`'s options of the same names. It reads their files, and so blocks."""

    def __init__(
        self,
        *,
        template: File | None,
        system: File | None,
        verbatim: bool,
        choices: Sequence[str] | None,
        scale: str | Sequence[float] | None,
        schema: File | Mapping[str, Any] | None,
        field: str | None,
        checklist_column: str | None,
        credit: str | Sequence[str] | Mapping[str, float] | None,
        awaits_responses: bool,
    ) -> None:
        self.checklist_column = checklist_column
        self.is_built_in = not template
        self._template = Template(fspath(template or checklist.TEMPLATE), not awaits_responses)
        self._opening = system_message(system)
        self._structured = None if schema is None else _structured(schema, field)
        self.kind: Kind
        if self._structured:
            self.kind = self._structured.inner
        elif checklist_column:
            self.kind = Choices(checklist.CHOICES)
        else:
            self.kind = _choices(choices or ()) if scale is None else _scale(scale)
        self.credits = _credits(credit, self.kind) if credit else None
        self._instruction = (self._structured or self.kind).instruction
        self._ending = "" if verbatim else f"\n\n{self._instruction}"
        self.request_defaults: dict[str, Any] = {"temperature": 0.0}
        if self._structured:
            self.request_defaults["json_schema"] = self._structured.schema

    def digest(self) -> str:
        return digest([self._template.source, self._instruction, *self._opening])

    def require_shown(self, name: str) -> None:
        """Raises `InputError` if the template cannot be showing this field."""
        if not re.search(rf"(?i){name}|\brow\b", self._template.source):
            raise InputError(f"the template must show {{{{ {name} }}}}, or the judge never sees it")

    def question(self, fields: Mapping[str, Any], origin: str) -> list[Message]:
        """Raises `InputError`, with `origin`, if the template cannot render these fields."""
        text = self._template.render(self._with_transcripts(fields, origin), origin)
        return [*self._opening, Message("user", text + self._ending)]

    def read(self, reply: Completion) -> dict[str, Any]:
        """What a vote records of the reply. Its `verdict` is `None` if the reply is unreadable."""
        is_whole = reply.finish == "stop"
        if not self._structured:
            reading = self.kind.reading(reply.answer, is_whole=is_whole)
            return {"verdict": reading.verdict, **reading.remarks}
        reading = self._structured.parse(reply.answer, is_whole=is_whole)
        verdict = self._structured.verdict_in(reading.verdict)
        return {"verdict": verdict, "object": reading.verdict, **reading.remarks}

    def credit_of(self, verdict: Any) -> float:
        if self.credits and verdict in self.credits:
            return self.credits[verdict]
        return self.kind.score(verdict)

    @property
    def reads_response_as_list(self) -> bool:
        return _is_used_as_a_list("response", self._template.source)

    def _with_transcripts(self, fields: Mapping[str, Any], origin: str) -> Mapping[str, Any]:
        """The row with its messages as text, unless the template reads them as a list."""
        for name, role in _ROLES.items():
            is_listed = isinstance(fields.get(name), list | tuple | dict)
            if is_listed and not _is_used_as_a_list(name, self._template.source):
                try:
                    fields = {**fields, name: as_text(column_of(fields, name, role))}
                except InputError as error:
                    raise InputError(f"{origin}: {error}") from None
        return fields


def _structured(schema: File | Mapping[str, Any], field: str | None) -> "Structured":
    from checkers.judging.structured import Structured  # jsonschema is slow to import

    return Structured(schema if isinstance(schema, Mapping) else fspath(schema), field)


def _choices(written: Sequence[str]) -> Choices:
    return Choices(list(filter(None, map(str.strip, _joined(written).split(",")))))


def _scale(written: str | Sequence[float]) -> Scale:
    if not (found := _RANGE.fullmatch(_joined(written).strip())):
        raise InputError(f"`scale` is written LOW HIGH, such as 1 10, not {written!r}")
    return Scale(float(found[1]), float(found[2]))


def _credits(written: str | Sequence[str] | Mapping[str, float], kind: Kind) -> dict[str, float]:
    if not isinstance(kind, Choices):
        raise InputError("`credit` is for verdicts that are choices")
    if isinstance(written, Mapping):
        written = [f"{name}={value}" for name, value in written.items()]
    return dict(_credit(entry, kind) for entry in _joined(written).split(",") if entry.strip())


def _credit(entry: str, kind: Choices) -> tuple[str, float]:
    name, equals, number = entry.rpartition("=")
    if not equals or (value := Scale(0, 1).value_of(number)) is None:
        raise InputError(f"`credit` is written CHOICE=N, with N from 0 to 1, not {entry!r}")
    if (choice := kind.value_of(name)) is None:
        raise unknown("choice", name.strip(), kind.names)
    return choice, value


def _joined(written: str | Sequence[object]) -> str:
    return written if isinstance(written, str) else ",".join(map(str, written))


@cache
def _is_used_as_a_list(name: str, template: str) -> bool:
    pattern = _USED_AS_A_LIST.format(name)
    return any(re.search(pattern, code) for code in _JINJA_CODE.findall(template))
