"""RewardBench version 1, with generative judges."""

from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from checkers.audit import Audit
from checkers.panel import Panel
from checkers.rewardbench.pairs import Contest, read_pairs
from checkers.rewardbench.prompts import ranking_messages
from checkers.rewardbench.ranking import placements, rank
from checkers.rewardbench.sections import Credits
from engine.data import Data
from engine.models import Message
from engine.options import Option
from engine.ports import Ports
from engine.records import Item, Outcome, Result, Scores, digest

_MOST_EXCHANGES = 2
_CHANCE = 0.5


class RewardBenchGen(Panel, kw_only=True, frozen=True):
    """RewardBench: a chat model, or an ensemble, picks the better of two answers.

    Example: engine run rewardbench-gen --model openai/gpt-4.1 --dataset pairs.jsonl
    """

    split: Annotated[str | None, Option("One split of a Hub set.", "input")] = None
    pref_sets: Annotated[bool, Option("Run the prior preference sets.", "input")] = False
    orders: Annotated[
        Literal["one", "all"], Option("Show each pair in one seeded order, or in all.")
    ] = "one"

    engine_flags: ClassVar[Mapping[str, str]] = {"--num_threads": "n_concurrent"}

    def identity(self) -> dict[str, Any]:
        turn = Message("user", "")
        wording = [ranking_messages([turn] * turns, ["", ""]) for turns in (1, 3)]
        return {**super().identity(), "prompt": digest(wording)}

    async def items(self, data: Data) -> AsyncIterator[Item[Contest]]:
        pairs = read_pairs(data, self.dataset, split=self.split, pref_sets=self.pref_sets)
        async for item in pairs:
            prompt = item.data.prompt
            if len(prompt) > 1 and sum(turn.role == "user" for turn in prompt) > _MOST_EXCHANGES:
                data.skip("longer than two exchanges")
            else:
                yield item

    async def evaluate(self, item: Item[Contest], ports: Ports) -> Outcome:
        orders = placements(self.seed, item, every=self.orders == "all")
        return await rank(self, item.data, orders, ports)

    def summarize(self, results: Iterable[Result]) -> Scores:
        ours, theirs, audit = Credits(), Credits(), Audit()
        for result in results:
            ours.add(result.subset, result.score or 0.0, result.group)
            # The reference credits a failed call as it does a reply with no verdict.
            reference = _CHANCE if result.status == "error" else result.reference_score or 0.0
            theirs.add(result.subset, reference, result.group)
            if result.detail:
                audit.add_ranking(result.detail)
        return Scores(
            metrics=ours.metrics(),
            subsets=ours.subsets(),
            reference_metrics=theirs.reference_metrics(),
            reference_subsets=theirs.subsets(),
            audit=audit.estimates(),
            notes=[*ours.notes(), "Not comparable with the leaderboard: the prompt is our own."],
        )
