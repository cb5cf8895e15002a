"""A judge's rubric: what is asked about a row, how the verdict is read, and what it earns."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from checkers.conversations.cells import list_in
from checkers.conversations.columns import are_messages, column_of
from checkers.conversations.messages import as_text, is_flattened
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
_USES = {
    "loop": r"\bfor\b.*\bin\s+{0}\b(?!\s*\.)|\b{0}\s*\|\s*(join|map|selectattr|rejectattr)\b",
    "part": r"\b{0}\s*(\[\s*-?\d+\s*\]|\.\d|\|\s*(first|last|tojson)\b)",
}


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
        self._uses = {n.casefold(): _use_of(n, self._template.source) for n in self._template.names}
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

    def names(self, column: str) -> bool:
        return column in self._uses

    def question(self, fields: Mapping[str, Any], origin: str) -> list[Message]:
        """Raises `InputError`, with `origin`, if the template cannot render these fields."""
        text = self._template.render(self._as_shown(fields, origin), origin)
        return [*self._opening, Message("user", text + self._ending)]

    def read(self, reply: Completion) -> dict[str, Any]:
        """What a vote records of the reply. Its `verdict` is `None` if the reply is unreadable."""
        is_whole = reply.finish == "stop"
        if self.checklist_column and (met := checklist.verdict_in_json(reply.answer)):
            return {"verdict": met}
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
        return bool(self._uses.get("response"))

    def _as_shown(self, fields: Mapping[str, Any], origin: str) -> Mapping[str, Any]:
        """The row with lists where the template wants them, and other messages as transcripts."""
        for name, value in fields.items():
            if (use := self._uses.get(name.casefold())) is None:
                continue
            try:
                shown = _as_list(value, use) if use else _as_transcript(name, value)
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None
            if shown is not value:
                fields = {**fields, name: shown}
        return fields


def _as_list(value: object, use: str) -> object:
    """A table holds a list as text, which a loop would go through letter by letter."""
    if not isinstance(value, str):
        return value
    if (listed := list_in(value)) is not None:
        return listed
    return ([value] if value.strip() else []) if use == "loop" else value


def _as_transcript(name: str, value: object) -> object:
    """A text that is a list of messages is how a table holds a conversation."""
    turns = value
    if isinstance(value, str) and not (turns := is_flattened(value) and list_in(value)):
        return value
    is_ours = name in _ROLES and isinstance(turns, list | tuple | dict)
    if not (is_ours or are_messages(turns, strictly=True)):
        return value
    return as_text(column_of({name: turns}, name, _ROLES.get(name, "user")))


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


def _use_of(name: str, template: str) -> str:
    """How the template uses a column as a list, or nothing if it only shows it."""
    code = "\n".join(_JINJA_CODE.findall(template))
    return next(
        (use for use, pattern in _USES.items() if re.search(pattern.format(name), code)), ""
    )
