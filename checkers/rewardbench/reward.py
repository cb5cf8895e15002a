"""RewardBench version 1, with reward models."""

from collections.abc import AsyncIterator, Iterable
from typing import Annotated

from checkers.rewardbench.pairs import Contest, read_pairs
from checkers.rewardbench.sections import Credits
from engine.benchmark import Benchmark, Needs
from engine.data import Data
from engine.models import RewardModel
from engine.options import Option
from engine.ports import Ports
from engine.records import Item, Outcome, Result, Scores


class RewardBench(Benchmark, kw_only=True, frozen=True):
    """RewardBench: a reward model must score the chosen answer above the rejected one.

    Example: engine run rewardbench --model baseline/length --dataset pairs.jsonl
    """

    model: Annotated[str | RewardModel, Option("A reward model.", written=str)]
    split: Annotated[str | None, Option("One split of a Hub set.", "input")] = None
    pref_sets: Annotated[bool, Option("Run the prior preference sets.", "input")] = False

    def needs(self) -> Needs:
        return Needs(reward=self.model)

    def items(self, data: Data) -> AsyncIterator[Item[Contest]]:
        return read_pairs(data, self.dataset, split=self.split, pref_sets=self.pref_sets)

    async def evaluate(self, item: Item[Contest], ports: Ports) -> Outcome:
        chosen, rejected = scores = await ports.score(item.data.conversations())
        credit = float(chosen > rejected)
        return Outcome(score=credit, reference_score=credit, detail={"scores": scores})

    def summarize(self, results: Iterable[Result]) -> Scores:
        credits = Credits()
        for result in results:
            credits.add(result.subset, result.score or 0.0, result.group)
        subsets = credits.subsets()
        return Scores(
            metrics=credits.metrics(),
            subsets=subsets,
            reference_metrics=credits.reference_metrics(),
            reference_subsets=subsets,
            notes=credits.notes(),
        )
