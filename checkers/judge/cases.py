"""Turns a judge's rows into items: with their responses, criteria and labels."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from checkers.conversations.columns import column_of
from checkers.conversations.messages import as_json, as_text
from checkers.judge import checklist, labels
from checkers.judge.checklist import Criterion
from checkers.judge.rubric import Rubric
from checkers.responses.layouts import Response, answers_in, finish_in, response_in
from checkers.responses.prompts import (
    LATER,
    TURN_COLUMNS,
    Prompt,
    listed,
    name_in,
    questions_of,
    script_of,
    text_in,
)
from checkers.responses.source import TO_BE_WRITTEN, Responses
from checkers.responses.turns import exchanges
from engine.api.models import Message
from engine.api.records import Item
from engine.datasets.rows import (
    Data,
    Dataset,
    Row,
    as_json_values,
    can_be_read_twice,
    fields_present,
    is_null,
)
from engine.datasets.sources import is_run_folder
from engine.digests import digest
from engine.errors import InputError

Fields = Mapping[str, Any]

_PLACEHOLDER = "An answer."
_OF_THE_ANSWER = ("response", "model", "finish")


class Case(Struct, frozen=True, omit_defaults=True):
    fields: Fields
    label: str | None
    prompt: Sequence[Message] | None = None
    """What the response answers, if it is still to be written or the row has later turns."""
    criteria: Sequence[Criterion] | None = None
    credit: Mapping[str, float] | None = None
    """It is here so that other credits score the saved replies again."""
    saved: Response | None = None
    """A response that comes from a file of its own, or from a run's folder."""
    later_turns: Sequence[str] = ()

    def at(self, turn: int, before: Sequence[Message]) -> "Case":
        """One of its turns, counted from 0. `before` is what was said since the first question."""
        shown = {"prompt": as_text([*self.asked, *before]), "turn": turn + 1}
        if len(references := listed(self.fields.get("reference"))) == len(self.later_turns) + 1:
            shown["reference"] = references[turn]
        return replace(self, fields={**self.fields, **shown}, later_turns=())

    @property
    def asked(self) -> Sequence[Message]:
        """The prompt, in which a mention of a marker means that the marker was asked for."""
        shown = self.fields.get("prompt", "")
        if isinstance(shown, list) and shown and isinstance(shown[-1], dict):
            shown = as_json(shown[:-1]) + str(shown[-1].get("content"))
        return self.prompt or [Message("user", shown if isinstance(shown, str) else as_json(shown))]

    def response(self, rubric: Rubric) -> Response | None:
        """What to grade. There is none if the rubric is about other columns, or indexes it."""
        if self.saved or self.prompt:
            return self.saved or TO_BE_WRITTEN
        own = self.fields.get("response", self.fields.get("Response"))
        is_turns = isinstance(own, list | dict) and not rubric.reads_response_as_list
        return response_in(own) if isinstance(own, str) or is_turns else None

    def views(self, response: str | None = None) -> list[Fields]:
        """What the template sees, for each question that is put to the judges."""
        fields = self.fields if response is None else {**self.fields, "response": response}
        if self.criteria is None:
            return [fields]
        return [{**fields, "criterion": c.criterion, "points": c.points} for c in self.criteria]

    def questions(
        self, rubric: Rubric, origin: str, response: str | None = None
    ) -> list[list[Message]]:
        return [rubric.question(fields, origin) for fields in self.views(response)]


class Sources(Struct, frozen=True, kw_only=True, dict=True):
    """Where a judge's rows, responses and labels come from, by `Judge`'s options."""

    dataset: Dataset | None
    split: str | None
    limit: int | None
    label: str | None
    labels: Dataset | None
    draws: bool
    adds_responses: bool
    """Responses come from a model or from a file of their own."""

    @property
    def label_column(self) -> str:
        return self.label or "label"

    @cached_property
    def is_run(self) -> bool:
        """Whether the data set is a run's folder, which has a row for each sample."""
        return isinstance(self.dataset, str | PathLike) and is_run_folder(Path(self.dataset))

    @property
    def has_samples(self) -> bool:
        """Whether several items can share an id."""
        return self.adds_responses or self.is_run


class _Asked(Prompt):
    fields: Fields
    known: Fields
    """The fields, and in a table also those of its header in lower case."""
    shown: Fields
    """What the template sees, apart from a response that is added."""
    own: Response | None
    later: Sequence[str]

    @property
    def script(self) -> Sequence[Message]:
        return script_of(self.turns, self.later)

    def own_responses(self) -> Sequence[Any]:
        return [self.own]


class CaseReader:
    """One pass over a judge's rows."""

    def __init__(self, sources: Sources, rubric: Rubric, responses: Responses, data: Data) -> None:
        self._sources, self._rubric, self._responses, self._data = sources, rubric, responses, data
        self._label_file: labels.LabelFile | None = None
        self._has_few_labels = False
        self._needs_prompt = sources.adds_responses or rubric.is_built_in

    async def items(self) -> AsyncIterator[Item[Case]]:
        await self._find_labels()
        dataset = self._sources.dataset
        async for asked, responses in self._responses.of(self._prompts, self._data, dataset):
            for item in self._items(asked, responses):
                self._try(item)
                yield item
        if self._label_file:
            self._label_file.refuse_unused()

    def _try(self, item: Item[Case]) -> None:
        """Render its questions now, so that a bad row is found before anything is spent."""
        if later := item.data.later_turns:
            for turn in range(len(later) + 1):
                case = item.data.at(turn, exchanges([Response(_PLACEHOLDER)] * turn, later))
                case.questions(self._rubric, item.origin, _PLACEHOLDER)
            return
        try:
            response = item.data.response(self._rubric)
        except InputError as error:
            raise InputError(f"{item.origin}: {error}") from None
        if not (response and response.problem):
            text = (
                _PLACEHOLDER if response is TO_BE_WRITTEN else response.text if response else None
            )
            item.data.questions(self._rubric, item.origin, text)

    def _rows(self, data: Data) -> labels.Rows:
        return data.rows(self._sources.dataset, dict[str, Any], split=self._sources.split)

    async def _prompts(self, data: Data) -> AsyncIterator[_Asked]:
        sources = self._sources
        async for row in self._rows(data):
            # A run's folder repeats a prompt for each of its own samples.
            if not (sources.is_run and sources.adds_responses and row.value["attempt"] > 1):
                yield self._asked(row)

    def _asked(self, row: Row[dict[str, Any]]) -> _Asked:
        sources, rubric = self._sources, self._rubric
        shown = fields = as_json_values(row.value)
        # A table's header may be in any case, and the template sees it as it is written.
        known = {name.lower(): fields[name] for name in fields} | fields if row.all_text else fields
        needs_prompt = self._needs_prompt or self._holds_played_turns(known)
        is_about_answers = needs_prompt or rubric.checklist_column
        name = name_in(row, known) if is_about_answers else row.written(known.get("id"))
        finish = None if sources.adds_responses and not sources.is_run else finish_in(known)
        turns: list[Message] = []
        if needs_prompt and (finish != "failed" or sources.adds_responses or known.get(LATER)):
            turns, later, last_turn = questions_of(row, known)
            if later:
                own = None if sources.adds_responses else _own_answers(row, known, finish)
                return _Asked(
                    row, turns, name, fields, known, self._of_turns(row, fields), own, later
                )
            shown = {"prompt": as_text(turns)}
            if not rubric.is_built_in:
                shown |= ({} if last_turn is None else {"reference": last_turn}) | fields
            elif not sources.adds_responses:
                shown["response"] = _own_response(row, known, last_turn)
        own = (
            response_in(known.get("response"), finish)
            if finish and (finish == "failed" or "response" in known)
            else None
        )
        return _Asked(row, turns, name, fields, known, shown, own, ())

    def _holds_played_turns(self, fields: Fields) -> bool:
        """A template that names `turns` shows the row in its own way, as one question."""
        if fields.get(LATER):
            return True
        if "turns" not in fields or self._rubric.names("turns") or not listed(fields["turns"]):
            return False
        lacks_prompt = self._rubric.names("prompt") and "prompt" not in fields
        return lacks_prompt or bool(listed(fields.get("response")))

    def _of_turns(self, row: Row[Any], fields: Fields) -> Fields:
        """What the template sees of a row of several turns, apart from what each turn adds."""
        sources = self._sources
        if sources.label or sources.labels is not None or sources.draws:
            raise row.error("has several `turns`, and a label is for one verdict")
        self._rubric.require_shown("prompt")
        return {k: v for k, v in fields.items() if k not in (*TURN_COLUMNS, "prompt", "response")}

    async def _find_labels(self) -> None:
        """Read any file of labels, or else find out whether only some rows have a label.

        Rows that can be read only once cannot be looked at ahead, so they must all have one.
        """
        sources, kind = self._sources, self._rubric.kind
        if (file := sources.labels) is not None:
            self._has_few_labels, self._label_file = True, labels.LabelFile()
            rows = Data().rows(file, dict[str, Any], columns=("id", sources.label_column))
            await self._label_file.read(rows, sources.label_column, kind)
        elif sources.label and can_be_read_twice(sources.dataset):
            rows = self._rows(self._data.aside())
            self._has_few_labels = await labels.are_some_missing(rows, sources.label, sources.limit)

    def _items(self, asked: _Asked, responses: Sequence[Response | None]) -> Iterator[Item[Case]]:
        sources, row, name = self._sources, asked.row, asked.id
        subset, group = text_in(asked.known, "subset"), text_in(asked.known, "group")
        if asked.later:  # as MT-Bench calls it
            subset = subset or text_in(asked.known, "category")
        if sources.has_samples:
            group = group or name
        has_failed = asked.own is not None and asked.own.problem == "failed"
        criteria, metadata = (None, {}) if has_failed else self._checklist(row, asked.known)
        first = asked.fields["attempt"] if sources.is_run else 1
        for attempt, response in enumerate(responses, first):
            prompt, saved = (asked.turns, None) if response is TO_BE_WRITTEN else (None, response)
            shown = asked.shown
            if sources.adds_responses and "response" in shown:
                shown = {name: value for name, value in shown.items() if name != "response"}
            label, of_label = (None, {}) if has_failed else self._label(asked, attempt, saved)
            case = Case(shown, label, prompt, criteria, self._rubric.credits, saved)
            if asked.later:
                case = replace(case, prompt=asked.turns, later_turns=asked.later)
            yield Item(
                name,
                case,
                attempt,
                subset,
                group,
                task=self._task(case),
                origin=row.origin,
                metadata=metadata | of_label,
            )

    def _task(self, case: Case) -> Case | None:
        """The case without its response or credits, by which runs are compared item by item."""
        if self._sources.has_samples or self._rubric.is_built_in or case.later_turns:
            fields = {k: v for k, v in case.fields.items() if k not in _OF_THE_ANSWER}
            if case.later_turns:
                return replace(case, fields=fields, credit=None, saved=None)
            return Case(fields, case.label, criteria=case.criteria)
        return replace(case, credit=None, saved=None) if case.credit or case.saved else None

    def _checklist(
        self, row: Row[dict[str, Any]], known: Fields
    ) -> tuple[list[Criterion] | None, dict[str, Any]]:
        if (column := self._rubric.checklist_column) is None:
            return None, {}
        try:
            return checklist.criteria_in(known, column if column in known else column.lower()), {
                "tags": checklist.tags_in(known)
            }
        except InputError as error:
            raise row.error(str(error)) from None

    def _label(
        self, asked: _Asked, attempt: int, saved: Response | None
    ) -> tuple[str | None, dict[str, Any]]:
        """The item's right answer. A few labels are metadata, so that adding one costs nothing."""
        sources, kind, row = self._sources, self._rubric.kind, asked.row
        about: dict[str, Any] = {}
        is_numbered = asked.name is None or (sources.is_run and "key" in asked.fields)
        if is_numbered and (sources.draws or self._label_file):
            about[labels.NAME] = _name_by_content(asked.shown, saved, attempt)
        if self._label_file:
            verdict = self._label_file.take(
                about.get(labels.NAME) or labels.name_for_labels(asked.id, attempt)
            )
        elif sources.label:
            verdict = labels.label_in(row, sources.label, kind)
        else:
            return None, about
        if not self._has_few_labels:
            if verdict is None:
                raise labels.no_label(row, sources.label_column)
            return kind.category(verdict), about
        if verdict is None:
            return None, about | {"label": None}
        return None, about | {
            "label": kind.category(verdict),
            "credit": self._rubric.credit_of(verdict),
        }


def _name_by_content(shown: Fields, saved: Response | None, attempt: int) -> str:
    """For a row with no id. Its number would lead a label to another row once rows have moved."""
    content = {name: shown[name] for name in sorted(shown) if name not in ("id", "attempt")}
    return f"row-{digest((content, saved or attempt))[:12]}"


def _own_response(row: Row[Any], fields: Fields, last_turn: str | None) -> object:
    if not is_null(fields.get("response")):
        return fields["response"] if isinstance(fields["response"], str) else [*_turns(row, fields)]
    if last_turn is None:
        raise row.error(f"has no `response`{fields_present(fields)}; add --generate or --responses")
    return last_turn


def _own_answers(row: Row[Any], fields: Fields, finish: str | None) -> Response:
    if not (answers := listed(fields.get("response"))) and finish != "failed":
        raise row.error(
            "has several `turns`, and no list in `response` with an answer to each; "
            "add --generate or --responses"
        )
    try:
        return answers_in(answers, finish)
    except InputError as error:
        raise row.error(str(error)) from None


def _turns(row: Row[Any], fields: Fields) -> Any:
    try:
        return to_builtins(column_of(fields, "response", "assistant"))
    except InputError as error:
        raise row.error(str(error)) from None
