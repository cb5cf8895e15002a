"""The `arena` benchmark."""

import os
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import combinations
from os import PathLike
from typing import Annotated, Any, Literal

from msgspec.structs import replace

from checkers.arena import descriptions, verdicts
from checkers.arena.answers import Answers, File, Prompt, by_name
from checkers.arena.pairs import Pair, Sample, challenges, saved_pairs
from checkers.arena.style import style_of
from checkers.arena.verdicts import Format, Game, Markers, OneToken
from checkers.judging.answering import AnsweringPanel
from checkers.judging.pair_template import PairTemplate
from checkers.judging.panel import Ballot, ask_until_majority, why_undecided
from checkers.judging.template import system_message
from checkers.options import Split, Verbatim
from checkers.responses import turns
from checkers.responses.source import TO_BE_WRITTEN, Responses
from engine.api.benchmark import STOPPING_OPTIONS, Needs, Weighting
from engine.api.descriptions import Description, RunDescription, as_text
from engine.api.models import ChatRequest, Completion, Message
from engine.api.options import Option, label
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores, Summary
from engine.datasets.rows import Data, Dataset
from engine.digests import digest
from engine.errors import InputError, NoResponse, unknown
from engine.tasks import gather

_TOP_LOGPROBS = 5

Order = tuple[int, int]
"""Which of a pair's answers is shown first, and which second."""


class Arena(AnsweringPanel, kw_only=True, frozen=True):
    """Rank models by a judge's verdicts on their answers, with and without control for style.

    Example: engine run arena --model openai/gpt-6-sol --answers old.jsonl new.jsonl --baseline old
    """

    dataset: Annotated[
        Dataset | None,
        Option("The prompts to play (default: those in the answers).", "input", written=str | None),
    ] = None
    answers: Annotated[
        File | Sequence[File] | Mapping[str, File],
        Option(
            "Each model's answers: a file or a run's folder, or NAME=FILE.",
            "input",
            written=str | list[str] | dict[str, str],
        ),
    ]
    baseline: Annotated[
        str | None, Option("The model that the others play (default: all play all).", "input")
    ] = None
    orders: Annotated[
        Literal["all", "one"], Option("Show each pair in both orders, or in one seeded order.")
    ] = "all"
    logprobs: Annotated[bool, Option("Ask for one token, and weigh it by its probability.")] = False
    tokens: Annotated[
        Sequence[str] | None,
        Option("That token, for the first answer and the second (A B).", written=list[str] | None),
    ] = None
    template: Annotated[
        str | PathLike[str] | None,
        Option("Your wording, with prompt, answer_a and answer_b.", "input", written=str | None),
    ] = None
    system: Annotated[
        str | PathLike[str] | None,
        Option("The judge's system message, or its file.", "input", written=str | None),
    ] = None
    verbatim: Verbatim = False
    split: Split = None

    command_line = replace(
        AnsweringPanel.command_line,
        answers_from="generate",
        without=(*STOPPING_OPTIONS, "n_containers"),
    )
    ranks_models = True

    def needs(self) -> Needs:
        if len(self._files) + bool(self._player) < 2:
            raise InputError("`answers` takes a file for each of two or more models")
        if self._player in self._files:
            raise InputError(f"two players are called {self._player}; write one as NAME=FILE")
        if self.tokens and not self.logprobs:
            raise InputError("`tokens` is for `logprobs`")
        if self.lazy_votes and self.logprobs:
            raise InputError("`lazy_votes` does not apply to `logprobs`: each vote moves the mean")
        _ = self._baseline
        return super().needs()

    def identity(self) -> dict[str, Any]:
        prompt = digest([self._template.source, self._ending, *self._opening])
        return {**super().identity(), "prompt": prompt}

    async def items(self, data: Data) -> AsyncIterator[Item[Pair]]:
        with closing(Answers(self._files, has_prompts=self.dataset is not None)) as answers:
            if self.dataset is None:
                await answers.find_prompts(data)
            else:
                await answers.read_prompts(data, self.dataset, self.split)
            await answers.read(data)
            for number, prompt in enumerate(answers.prompts):
                data.row = prompt.row
                for item in self._pairs(prompt, self._samples(answers, number), data):
                    yield item

    async def evaluate(self, item: Item[Pair], ports: Ports) -> Outcome:
        pair, orders = item.data, self._orders(item)
        if pair.failed:
            raise NoResponse(f"the request to {pair.failed[0]} failed")
        if not pair.theirs:
            return await self._judge(pair, orders, ports)
        played = await self._responses.play(TO_BE_WRITTEN, pair.prompt, pair.later_turns, ports)
        sides = dict(zip(pair.models, (played.to_grade, pair.theirs), strict=True))
        outcomes = await gather(
            self._judge(Pair.of(pair.prompt, pair.later_turns, sides, turn), orders, ports)
            for turn in range(len(played.to_grade))
        )
        if pair.later_turns:
            outcome = turns.combined(outcomes, played.error)
            return replace(outcome, detail=outcome.detail | played.detail | {"models": pair.models})
        (answer,), (outcome,) = played.answers, outcomes
        written = {"prompt": pair.prompt, "response": answer.text, "finish": answer.finish}
        return replace(outcome, detail=outcome.detail | written)

    async def _judge(self, pair: Pair, orders: Sequence[Order], ports: Ports) -> Outcome:
        polls = await gather([self._poll(pair, order, ports) for order in orders])
        games = [self._game(poll) for poll in polls]
        ballots = [ballot for poll in polls for ballot in poll]
        detail: dict[str, Any] = {
            "models": pair.models,
            "verdict": None,
            "games": [
                {"order": order, "share": game and game.share}
                for order, game in zip(orders, games, strict=True)
            ],
            "styles": [list(style_of(answer)) for answer in pair.answers],
            **self._recorded_votes(ballots, len(orders)),
            **({"cut_off": pair.cut_off} if pair.cut_off else {}),
        }
        if (match := _match_of(games, orders)) is None:
            # A reply of one token always ends at its limit, so it was not cut off.
            status = "unreadable" if self.logprobs else why_undecided(ballots)
            return Outcome(score=None, status=status, detail=detail)
        winner = "tie" if match.share == 0.5 else pair.models[match.share < 0.5]
        detail |= {"verdict": winner, "battles": match.battles}
        return Outcome(score=match.share, detail=detail)

    def summarize(self, results: Iterable[Result]) -> Scores:
        from checkers.arena.ranking import Tally  # numpy is slow to import

        tally = Tally(filter(None, [*self._files, self._player]), self._baseline, self.seed)
        for result in turns.EveryTurn(results):
            tally.add(result)
        found = self._without_biased_figures(tally.scores())
        if own := found.metrics.get(name := f"win_rate/{self._player}"):
            return replace(found, metrics={name: own} | found.metrics)
        return found

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        raise InputError("an arena ends in a ranking")

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        if data and data.get("theirs"):
            data = _with_answers(data, result.detail.get("response"))
        if turns.BY_TURN not in result.detail:
            return descriptions.describe(result, data)
        each = [descriptions.describe(turn, None) for turn in turns.turns_of(result)]
        return turns.describe_turns(descriptions.describe(turns.without_turns(result), data), each)

    @classmethod
    def describe_run(cls, summary: Summary) -> RunDescription:
        return descriptions.describe_run(summary)

    @classmethod
    def subsets_of(cls, result: Result) -> Mapping[str, float | None]:
        share = result.score if result.status == "scored" else None
        subsets = {str(result.subset): share}
        if (category := result.metadata.get("category")) and share is not None:
            a, b = result.detail["models"]
            subsets |= {f"{category}/{a}": share, f"{category}/{b}": 1 - share}
        if (turn := result.metadata.get("turn")) and share is not None:
            a, b = result.detail["models"]
            subsets |= {f"turn_{turn}/{a}": share, f"turn_{turn}/{b}": 1 - share}
        return subsets

    async def first_items(
        self, items: AsyncIterator[Item[Any]], count: int
    ) -> AsyncIterator[Item[Any]]:
        """The limit counts prompts, so that every model plays the same ones."""
        last = None
        async for item in items:
            if (count := count - (item.origin != last)) < 0:
                return
            last = item.origin
            yield item

    @cached_property
    def _responses(self) -> Responses:
        return self._responses_or(None)

    @cached_property
    def _player(self) -> str | None:
        """The name of the model in `generate`."""
        return None if self.generate is None else label(self.generate)

    @cached_property
    def _files(self) -> dict[str, File]:
        return by_name(self.answers)

    @cached_property
    def _baseline(self) -> str | None:
        """The baseline's name, whether the user gave that or its file."""
        if self.baseline is None and self._player and len(self._files) == 1:
            return next(iter(self._files))
        if self.baseline is None or self.baseline in self._files:
            return self.baseline
        for name, file in self._files.items():
            if os.path.realpath(file) == os.path.realpath(self.baseline):
                return name
        raise unknown("baseline", self.baseline, self._files)

    @cached_property
    def _opponents(self) -> list[tuple[str, str]]:
        names = sorted(self._files)
        if self._baseline is None:
            return list(combinations(names, 2))
        return [(name, self._baseline) for name in names if name != self._baseline]

    @cached_property
    def _format(self) -> Format:
        return OneToken(self.tokens or ("A", "B")) if self.logprobs else Markers()

    @cached_property
    def _template(self) -> PairTemplate:
        return PairTemplate(self.template or verdicts.TEMPLATE)

    @cached_property
    def _opening(self) -> list[Message]:
        if self.system or self.template:
            return system_message(self.system)
        return [Message("system", verdicts.GUIDANCE)]

    @cached_property
    def _ending(self) -> str:
        names_markers = self._template.names_markers or any(
            "[[" in m.content for m in self._opening
        )
        is_told = self.verbatim or (names_markers and not self.logprobs)
        return "" if is_told else f"\n\n{self._format.instruction}"

    @cached_property
    def _request(self) -> ChatRequest:
        if not self.logprobs:
            return self.request((), temperature=0.0)
        request = self.request((), temperature=0.0, top_logprobs=_TOP_LOGPROBS)
        return replace(request, max_tokens=self.max_tokens or 1)

    def _samples(self, answers: Answers, number: int) -> dict[str, Sequence[Sample]]:
        prompt = answers.prompts[number]
        read = partial(self._responses.answers, prompt=prompt.turns, turns=len(prompt.later) + 1)
        return {model: list(map(read, answers.of(model, number))) for model in self._files}

    def _pairs(
        self, prompt: Prompt, samples: Mapping[str, Sequence[Sample]], data: Data
    ) -> Iterator[Item[Pair]]:
        """The model in `generate` plays each of the others, and they do not play each other."""
        if self._player:
            for opponent, theirs in samples.items():
                count = self.generate_samples or 1
                yield from challenges(prompt, (self._player, opponent), theirs, count, data)
            return
        for a, b in self._opponents:
            yield from saved_pairs(prompt, {a: samples[a], b: samples[b]}, data)

    def _orders(self, item: Item[Pair]) -> list[Order]:
        """Both orders, or one that is drawn by the models' names, whichever is the baseline."""
        if self.orders == "all":
            return [(1, 0), (0, 1)]
        a, b = item.data.models
        is_swapped = a > b and not self._player
        first = (int(digest((self.seed, item.known_as, item.attempt)), 16) + is_swapped) % 2
        return [(first, 1 - first)]

    async def _poll(self, pair: Pair, order: Order, ports: Ports) -> list[Ballot]:
        text = self._template.render(pair.prompt, *map(pair.shown, order))
        if pair.before:
            text += f"\n\n{verdicts.OF_A_LATER_TURN}"
        messages = [*self._opening, Message("user", text + self._ending)]
        request = replace(self._request, messages=messages)
        return await self._ask_voters(
            request, ports, partial(self._read, order), ask_until_majority
        )

    def _read(self, order: Order, reply: Completion) -> dict[str, Any]:
        verdict = (reading := self._format.reading(reply)).verdict
        vote = {"order": order, "verdict": verdict, **reading.remarks}
        if verdict is not None:
            vote["share"] = self._format.combine([verdict]).share
            if self.logprobs and not reply.logprobs:
                vote["unweighted"] = True
        return vote

    def _game(self, poll: Sequence[Ballot]) -> Game | None:
        readable = [ballot.verdict for ballot in poll if ballot.verdict is not None]
        return self._format.combine(readable) if readable else None


def _with_answers(data: dict[str, Any], written: str | list[str] | None) -> dict[str, Any]:
    """The data of an item whose first model answered during the run, as that of any other."""
    ours = written if isinstance(written, list) else [written or ""]
    theirs = [answer.get("text", "") for answer in data["theirs"]]
    answers = [each[0] if len(each) == 1 else each for each in (ours, theirs)]
    return {name: data[name] for name in data if name != "theirs"} | {
        "answers": list(map(as_text, answers))
    }


def _match_of(games: Sequence[Game | None], orders: Sequence[Order]) -> Game | None:
    """The first model's share over all orders, or `None` unless each order has a verdict."""
    played = [(game, order) for game, order in zip(games, orders, strict=True) if game]
    battles = sum(game.battles for game, _ in played)
    won = sum(game.battles * abs(order[0] - game.share) for game, order in played)
    return Game(won / battles, battles) if all(games) else None
