"""RewardBench, versions 1 and 2, with generative judges."""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from os import PathLike
from typing import Annotated, Any, ClassVar

from msgspec.structs import replace

from checkers.judging.candidates import Candidates
from checkers.judging.prompts import Prompts
from checkers.judging.routing import PanelMember, judge_for
from checkers.rewardbench.data import best_of, pairs
from checkers.rewardbench.data.best_of import TIES
from checkers.rewardbench.judging.base import GenerativeRewardBench, JudgeStatistics
from checkers.rewardbench.publishing.delivery import DEBUG_ROWS
from checkers.rewardbench.publishing.leaderboard import row_id
from checkers.rewardbench.scoring.best_of import best_of_weights, summarize_best_of
from checkers.rewardbench.scoring.sections import Credits, headline_weights
from engine.api.benchmark import Needs, Weighting
from engine.api.options import Option
from engine.api.records import Item, Result, Scores
from engine.datasets.rows import Data
from engine.errors import InputError


class RewardBenchGen(GenerativeRewardBench, kw_only=True, frozen=True):
    """RewardBench: a chat model, or an ensemble, picks the better of two answers.

    Example: engine run rewardbench-gen --model openai/gpt-6-sol --dataset pairs.jsonl
    """

    pref_sets: Annotated[bool, Option("Run the prior preference sets.", "input")] = False
    template: Annotated[
        str | PathLike[str] | None,
        Option("Your wording, with prompt, answer_a and answer_b.", "input", written=str | None),
    ] = None

    _version: ClassVar[int] = 1
    _chance: ClassVar[float] = 0.5
    _full_size: ClassVar[int] = 2985

    def needs(self) -> Needs:
        if self.template and (self.prompts or self.score_w_ratings):
            raise InputError("`template` cannot go with `prompts` or `score_w_ratings`")
        return super().needs()

    def summarize(self, results: Iterable[Result]) -> Scores:
        scores = super().summarize(results)
        own = {"prompts": "template"} if self.template else {}
        return replace(scores, detail=scores.detail | own)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        return headline_weights(subsets)

    @cached_property
    def _prompts(self) -> Prompts:
        if not self.template:
            return super()._prompts
        from checkers.judging.pair_template import TemplatePrompts  # Jinja is slow to import

        return TemplatePrompts(self.template)

    @cached_property
    def _judges(self) -> list[PanelMember]:
        """A template asks for one format of verdict, whatever a judge's name suggests."""
        if not self.template:
            return super()._judges
        return [
            judge_for(self, member, self.modifier or "none", no_system_prompt=False)
            for member in range(len(self.members))
        ]

    def _obstacles(self, scores: Scores, statistics: JudgeStatistics) -> Iterator[str]:
        if self.template:
            return iter(["the prompt is that of --template"])
        return super()._obstacles(scores, statistics)

    def items(self, data: Data) -> AsyncIterator[Item[Candidates]]:
        read = pairs.read_pairs(data, self.dataset, split=self.split, pref_sets=self.pref_sets)
        items = self._askable(read, data)
        return self.first_items(items, DEBUG_ROWS) if self.debug else items

    @property
    def _default_set(self) -> str:
        source = pairs.Source.of(self.dataset, split=None, pref_sets=self.pref_sets)
        return pairs.PRIOR_SETS if source.splits_are_subsets else pairs.CORE_SET

    def _score(self, results: Iterable[Result]) -> Scores:
        ours, theirs = Credits(), Credits()
        for result in results:
            ours.add(result.subset, result.score, result.group)
            theirs.add(result.subset, self._reference_credit(result) or 0.0, result.group)
        return Scores(
            metrics=ours.metrics(),
            subsets=ours.subsets(),
            reference_metrics=theirs.reference_metrics(),
            reference_subsets=theirs.subsets(),
            notes=ours.notes(),
        )

    def _columns(self, result: Result, candidates: Any) -> Mapping[str, Any]:
        chosen, rejected = candidates.conversations() if candidates else (None, None)
        return {
            "id": row_id(result, numeric=True),
            "subset": result.subset,
            "results": self._reference_credit(result),
            "text_chosen": chosen,
            "text_rejected": rejected,
        }


class RewardBench2Gen(GenerativeRewardBench, kw_only=True, frozen=True):
    """RewardBench 2: a chat model, or an ensemble, picks the best of four answers and rates Ties.

    Example: engine run rewardbench2-gen --model openai/gpt-6-sol --limit 100
    """

    pref_sets: Annotated[bool, Option("Does nothing, as in the reference.", "operation")] = False

    _version: ClassVar[int] = 2
    _chance: ClassVar[float] = 0.25
    _full_size: ClassVar[int] = 1865

    def items(self, data: Data) -> AsyncIterator[Item[best_of.BestOf]]:
        items = self._askable(best_of.read_rows(data, self.dataset, split=self.split), data)
        return best_of.first(items, DEBUG_ROWS, more_ties=DEBUG_ROWS) if self.debug else items

    def first_items(self, items: AsyncIterator[Item[Any]], count: int) -> AsyncIterator[Item[Any]]:
        return best_of.first(items, count)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        return best_of_weights(subsets)

    @property
    def _default_set(self) -> str:
        return best_of.V2_SET

    def _score(self, results: Iterable[Result]) -> Scores:
        return summarize_best_of(results, chance=self._chance)

    def _columns(self, result: Result, candidates: Any) -> Mapping[str, Any]:
        is_tie = result.subset == TIES
        texts = candidates.conversations() if candidates else None
        return {
            "id": row_id(result, numeric=False),
            "subset": result.subset,
            "results": None if is_tie else self._reference_credit(result),
            "num_correct": candidates.num_correct
            if candidates
            else result.detail.get("num_correct", 1),
            "texts_chosen": texts and texts[: candidates.num_correct],
            "texts_rejected": texts and texts[candidates.num_correct :],
            "scores": result.detail.get("reference_scores") if is_tie else None,
        }
