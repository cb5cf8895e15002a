"""Turns a judge's rows into items: with their responses, criteria and labels."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from copy import copy
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from checkers.judge import checklist, labels
from checkers.judge.checklist import Criterion
from checkers.judge.responses import SavedResponses
from checkers.judge.rubric import Rubric
from checkers.judging.answering import name_of, question_of, text_in
from checkers.judging.conversations import column_of
from checkers.judging.messages import as_text
from checkers.judging.responses import AnswerFinder
from engine.api.models import Message
from engine.api.records import Item
from engine.datasets.rows import Data, Dataset, Row, as_json_values, fields_present, is_null
from engine.datasets.sources import is_run_folder
from engine.errors import InputError

Fields = Mapping[str, Any]

_PLACEHOLDER = "An answer."
_OF_THE_ANSWER = ("response", "model")


class Case(Struct, frozen=True, omit_defaults=True):
    fields: Fields
    label: str | None
    prompt: Sequence[Message] | None = None
    """What the answering model is asked, if there is one."""
    criteria: Sequence[Criterion] | None = None
    credit: Mapping[str, float] | None = None
    """It is here so that other credits score the saved replies again."""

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
    responses: Dataset | None
    samples: int
    """How many responses a model writes for each row, or 0 if there is no such model."""

    @property
    def label_column(self) -> str:
        return self.label or "label"

    @property
    def adds_responses(self) -> bool:
        return bool(self.samples) or self.responses is not None

    @cached_property
    def is_run(self) -> bool:
        """Whether the data set is a run's folder, which has a row for each sample."""
        return isinstance(self.dataset, str | PathLike) and is_run_folder(Path(self.dataset))

    @property
    def has_samples(self) -> bool:
        """Whether several items can share an id."""
        return self.adds_responses or self.is_run


class CaseReader:
    """One pass over a judge's rows."""

    def __init__(
        self, sources: Sources, rubric: Rubric, find_answer: AnswerFinder, data: Data
    ) -> None:
        self._sources, self._rubric, self._data = sources, rubric, data
        self._find_answer = find_answer
        self._saved: SavedResponses | None = None
        self._label_file: labels.LabelFile | None = None
        self._has_few_labels = False
        self._needs_prompt = sources.adds_responses or rubric.is_built_in

    async def items(self) -> AsyncIterator[Item[Case]]:
        sources = self._sources
        await self._find_labels()
        with ExitStack() as stack:
            if sources.responses is not None:
                self._saved = stack.enter_context(closing(SavedResponses(self._find_answer)))
                await self._saved.read(self._data, sources.responses)
            async for row in self._rows(self._data):
                for item in self._items(row):
                    # Rendered now, so that a bad row is found before anything is spent.
                    response = _PLACEHOLDER if sources.samples else None
                    item.data.questions(self._rubric, item.origin, response)
                    yield item
        if self._label_file:
            self._label_file.refuse_unused()

    def _rows(self, data: Data) -> labels.Rows:
        return data.rows(self._sources.dataset, dict[str, Any], split=self._sources.split)

    async def _find_labels(self) -> None:
        """Read any file of labels, or else find out whether only some rows have a label.

        Rows that can be read only once cannot be looked at ahead, so they must all have one.
        """
        sources, kind = self._sources, self._rubric.kind
        if (file := sources.labels) is not None:
            self._has_few_labels, self._label_file = True, labels.LabelFile()
            rows = Data()._rows(file, dict[str, Any], columns=("id", sources.label_column))
            await self._label_file.read(rows, sources.label_column, kind)
        elif sources.label and isinstance(sources.dataset, PathLike | Sized):
            ahead = copy(self._data)
            ahead.skipped = Counter()
            rows = self._rows(ahead)
            self._has_few_labels = await labels.are_some_missing(rows, sources.label, sources.limit)

    def _items(self, row: Row[dict[str, Any]]) -> Iterator[Item[Case]]:
        fields = as_json_values(row.value)
        # A table's header may be in any case, and the template sees it as it is written.
        known = {name.lower(): fields[name] for name in fields} | fields if row.all_text else fields
        is_about_answers = self._needs_prompt or self._rubric.checklist_column
        name = name_of(row, known) if is_about_answers else row.name(known.get("id"))
        subset, group = text_in(known, "subset"), text_in(known, "group")
        if self._sources.has_samples:
            group = group or name
        criteria, metadata = self._checklist(row, known)
        for attempt, case in self._cases(row, name, fields, known):
            label, of_label = self._label(row, labels.name_for_labels(name, attempt))
            case = replace(case, label=label, criteria=criteria, credit=self._rubric.credits)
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

    def _cases(
        self, row: Row[dict[str, Any]], name: str, fields: Fields, known: Fields
    ) -> Iterator[tuple[int, Case]]:
        """A case for each of the row's responses, with the sample's number."""
        attempt = fields["attempt"] if self._sources.is_run else 1
        if not self._needs_prompt:
            yield attempt, Case(fields, None)
            return
        prompt, last_turn = question_of(row, known)
        shown: Fields = {"prompt": as_text(prompt)}
        if not self._rubric.is_built_in:
            shown = {**shown, **({} if last_turn is None else {"reference": last_turn}), **fields}
        if samples := self._sources.samples:
            if attempt == 1:  # a run's folder repeats a prompt for each of its own samples
                yield from enumerate([Case(shown, None, prompt)] * samples, 1)
        elif self._saved:
            if not (found := self._saved.find(name, prompt, row.origin)):
                self._data.skip("no saved response")
            for sample, text in found.items() if attempt == 1 else ():
                yield sample, Case({**shown, "response": text}, None)
        else:
            yield attempt, Case({**shown, "response": _response(row, known, last_turn)}, None)

    def _task(self, case: Case) -> Case | None:
        """The case without its response or credits, by which runs are compared item by item."""
        if self._sources.has_samples or self._rubric.is_built_in:
            fields = {k: v for k, v in case.fields.items() if k not in _OF_THE_ANSWER}
            return Case(fields, case.label, criteria=case.criteria)
        return replace(case, credit=None) if case.credit else None

    def _checklist(
        self, row: Row[dict[str, Any]], known: Fields
    ) -> tuple[list[Criterion] | None, dict[str, Any]]:
        if (column := self._rubric.checklist_column) is None:
            return None, {}
        try:
            return checklist.criteria_in(known, column), {"tags": checklist.tags_in(known)}
        except InputError as error:
            raise row.error(str(error)) from None

    def _label(self, row: Row[dict[str, Any]], name: str) -> tuple[str | None, dict[str, Any]]:
        """The item's right answer. A few labels are metadata, so that adding one costs nothing."""
        sources, kind = self._sources, self._rubric.kind
        if self._label_file:
            verdict = self._label_file.take(name)
        elif sources.label:
            verdict = labels.label_in(row, sources.label, kind)
        else:
            return None, {}
        if not self._has_few_labels:
            if verdict is None:
                raise labels.no_label(row, sources.label_column)
            return kind.category(verdict), {}
        if verdict is None:
            return None, {"label": None}
        return None, {"label": kind.category(verdict), "credit": self._rubric.credit_of(verdict)}


def _response(row: Row[Any], fields: Fields, last_turn: str | None) -> str:
    if not is_null(fields.get("response")):
        try:
            return as_text(column_of(fields, "response", "assistant"))
        except InputError as error:
            raise row.error(str(error)) from None
    if last_turn is None:
        raise row.error(f"has no `response`{fields_present(fields)}; add --generate or --responses")
    return last_turn
