"""RewardBench, versions 1 and 2, with generative judges."""

from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Annotated, Any, ClassVar

from checkers.rewardbench import pairs, v2
from checkers.rewardbench.judged import Judged
from checkers.rewardbench.leaderboard import row_id
from checkers.rewardbench.pairs import Contest
from checkers.rewardbench.publishing import DEBUG_ROWS
from checkers.rewardbench.sections import Credits
from checkers.rewardbench.ties import TIES
from engine.benchmark import first
from engine.data import Data
from engine.options import Option
from engine.records import Item, Result, Scores


class RewardBenchGen(Judged, kw_only=True, frozen=True):
    """RewardBench: a chat model, or an ensemble, picks the better of two answers.

    Example: engine run rewardbench-gen --model openai/gpt-4.1 --dataset pairs.jsonl
    """

    pref_sets: Annotated[bool, Option("Run the prior preference sets.", "input")] = False

    _version: ClassVar[int] = 1
    _chance: ClassVar[float] = 0.5
    _full_size: ClassVar[int] = 2985

    def items(self, data: Data) -> AsyncIterator[Item[Contest]]:
        read = pairs.read_pairs(data, self.dataset, split=self.split, pref_sets=self.pref_sets)
        items = self._askable(read, data)
        return first(items, DEBUG_ROWS) if self.debug else items

    @property
    def _default_set(self) -> str:
        source = pairs.Source.of(self.dataset, split=None, pref_sets=self.pref_sets)
        return pairs.PRIOR_SETS if source.splits_are_subsets else pairs.CORE_SET

    def _score(self, results: Iterable[Result]) -> Scores:
        ours, theirs = Credits(), Credits()
        for result in results:
            ours.add(result.subset, result.score or 0.0, result.group)
            theirs.add(result.subset, self._reference_credit(result) or 0.0, result.group)
        return Scores(
            metrics=ours.metrics(),
            subsets=ours.subsets(),
            reference_metrics=theirs.reference_metrics(),
            reference_subsets=theirs.subsets(),
            notes=ours.notes(),
        )

    def _columns(self, result: Result, contest: Any) -> Mapping[str, Any]:
        chosen, rejected = contest.conversations() if contest else (None, None)
        return {
            "id": row_id(result, numeric=True),
            "subset": result.subset,
            "results": self._reference_credit(result),
            "text_chosen": chosen,
            "text_rejected": rejected,
        }


class RewardBench2Gen(Judged, kw_only=True, frozen=True):
    """RewardBench 2: a chat model, or an ensemble, picks the best of four answers and rates Ties.

    Example: engine run rewardbench2-gen --model openai/gpt-4.1 --limit 100
    """

    pref_sets: Annotated[bool, Option("Does nothing, as in the reference.", "operation")] = False

    _version: ClassVar[int] = 2
    _chance: ClassVar[float] = 0.25
    _full_size: ClassVar[int] = 1865

    def items(self, data: Data) -> AsyncIterator[Item[v2.BestOf]]:
        items = self._askable(v2.read_rows(data, self.dataset, split=self.split), data)
        return v2.first(items, DEBUG_ROWS, more_ties=DEBUG_ROWS) if self.debug else items

    def _limited(self, items: AsyncIterator[Item[Any]], limit: int) -> AsyncIterator[Item[Any]]:
        return v2.first(items, limit)

    @property
    def _default_set(self) -> str:
        return v2.V2_SET

    def _score(self, results: Iterable[Result]) -> Scores:
        return v2.summarize(results, chance=self._chance)

    def _columns(self, result: Result, contest: Any) -> Mapping[str, Any]:
        is_tie = result.subset == TIES
        texts = contest.conversations() if contest else None
        return {
            "id": row_id(result, numeric=False),
            "subset": result.subset,
            "results": None if is_tie else self._reference_credit(result),
            "num_correct": contest.num_correct if contest else result.detail.get("num_correct", 1),
            "texts_chosen": texts and texts[: contest.num_correct],
            "texts_rejected": texts and texts[contest.num_correct :],
            "scores": result.detail.get("reference_scores") if is_tie else None,
        }
