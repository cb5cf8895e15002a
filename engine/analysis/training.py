"""A run's samples as training data: each prompt's best, or its best and its worst."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from engine.analysis.export import Export, Row
from engine.analysis.items import kind_of
from engine.analysis.kept import ItemReader, Kept
from engine.api.descriptions import Answered
from engine.api.records import Result
from engine.digests import digest
from engine.errors import InputError
from engine.storage.folder import SavedRun
from engine.storage.log import filling, scratch_database

_TABLES = """
    CREATE TABLE prompt (number INTEGER PRIMARY KEY, name UNIQUE, messages);
    CREATE TABLE sample (prompt, wording, score, messages);
"""
_BY_PROMPT = """
    SELECT number, avg(score), min(sample.rowid) FROM prompt JOIN sample ON sample.prompt = number
    GROUP BY number, wording ORDER BY 1, 2 DESC, 3
"""
"""Equal texts are one sample, with the mean of their scores."""
_ROUNDING = 1e-9

_encode = msgspec.json.encode


class _Sample(NamedTuple):
    prompt: int
    score: float
    number: int


class Samples:
    """A run's usable samples by prompt, wherever in the run they are. They are kept on disk."""

    def __init__(self) -> None:
        self.left_out = Counter[str]()
        """How many samples or prompts, for each reason."""
        self.written = 0
        self._of_samples = Counter[str]()
        self._floor = 0.0
        """The score of a wrong answer: 0, or the lowest in the run if that is less."""
        self._db = scratch_database(_TABLES)

    def close(self) -> None:
        self._db.close()

    def read(self, run: SavedRun) -> None:
        kind, has_samples = kind_of(run.manifest), False
        with ItemReader(run, None) as reader, filling():
            for result in run.results:
                if result.status != "scored":
                    self._of_samples[f"samples that {_fault_of(result)}"] += 1
                    continue
                kept = reader.get(result, with_replies=False)
                if not (samples := list(kind.samples_of(result, kept.data, kept.row))):
                    self._of_samples["items without a prompt, a response or a score"] += 1
                for sample in samples:
                    has_samples = True
                    self._add(sample, kept)
        if not has_samples:
            raise InputError(
                f"{run.path} has no scored response to a prompt. Use a run that scores responses, "
                "such as `engine run math --samples 8` or `engine run judge --generate MODEL`"
            )

    def best(self, min_score: float | None) -> Export:
        def rows() -> Iterator[Row]:
            for best, *_ in self._good_enough(min_score):
                self.written += 1
                yield {"messages": [*self._prompt(best), *self._answer(best)]}

        return Export(["messages"], rows)

    def pairs(self, min_score: float | None, min_margin: float) -> Export:
        def rows() -> Iterator[Row]:
            for samples in self._good_enough(min_score):
                best, worst = samples[0], samples[-1]
                if reason := _why_no_pair(best, worst, min_margin):
                    self.left_out[f"prompts {reason}"] += 1
                    continue
                self.written += 1
                answers = {"chosen": self._answer(best), "rejected": self._answer(worst)}
                yield {"prompt": self._prompt(best), **answers}

        return Export(["prompt", "chosen", "rejected"], rows)

    def _add(self, sample: Answered, kept: Kept) -> None:
        if sample.finish == "length":
            self._of_samples["samples that were cut off"] += 1
        elif not all(turn.content.strip() for turn in sample.answer):
            self._of_samples["samples that give no answer"] += 1
        else:
            prompt = kept.asked[0].messages if sample.was_asked and kept.asked else sample.prompt
            name = digest([*prompt, *(turn for turn in sample.answer if turn.role == "user")])
            wording = digest([turn.content.split() for turn in sample.answer])
            self._floor = min(self._floor, sample.score)
            self._db.execute(
                "INSERT OR IGNORE INTO prompt VALUES (NULL, ?, ?)", (name, _encode(prompt))
            )
            self._db.execute(
                "INSERT INTO sample SELECT number, ?, ?, ? FROM prompt WHERE name = ?",
                (wording, sample.score, _encode(sample.answer), name),
            )

    def _good_enough(self, min_score: float | None) -> Iterator[Sequence[_Sample]]:
        """Each prompt's samples, best first. It counts anew, as a writer may read twice."""
        self.left_out, self.written = self._of_samples.copy(), 0
        for _, lines in groupby(self._db.execute(_BY_PROMPT), itemgetter(0)):
            samples = [_Sample(*line) for line in lines]
            if min_score is not None and samples[0].score < min_score - _ROUNDING:
                self.left_out["prompts whose best score is below --min-score"] += 1
            elif min_score is None and samples[0].score <= self._floor:
                self.left_out[f"prompts whose samples all score {self._floor:g}"] += 1
            else:
                yield samples

    def _prompt(self, sample: _Sample) -> Any:
        return self._messages("SELECT messages FROM prompt WHERE number = ?", sample.prompt)

    def _answer(self, sample: _Sample) -> Any:
        return self._messages("SELECT messages FROM sample WHERE rowid = ?", sample.number)

    def _messages(self, query: str, number: int) -> Any:
        return msgspec.json.decode(self._db.execute(query, (number,)).fetchone()[0])


def _fault_of(result: Result) -> str:
    if result.status in ("error", "not_run"):
        return "failed or were not run"
    if result.score is None:
        return "got no verdict"
    return "were cut off" if result.status == "truncated" else "give no answer"


def _why_no_pair(best: _Sample, worst: _Sample, min_margin: float) -> str | None:
    if best is worst:
        return "with only one usable text"
    if math.isclose(best.score, worst.score, abs_tol=_ROUNDING):
        return "whose samples all score the same"
    if best.score - worst.score < min_margin - _ROUNDING:
        return "whose margin is below --min-margin"
    return None
