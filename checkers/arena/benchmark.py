"""The `arena` benchmark."""

import os
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import combinations
from os import PathLike
from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from checkers.arena import descriptions, verdicts
from checkers.arena.answers import Answers, File, Prompt, by_name
from checkers.arena.style import style_of
from checkers.arena.verdicts import Format, Game, Markers, OneToken
from checkers.judging.pair_template import PairTemplate
from checkers.judging.panel import Ballot, Panel, ask_until_majority, why_undecided
from checkers.judging.template import system_message
from checkers.responses.layouts import MISSING, Response
from checkers.responses.source import Responses
from engine.api.benchmark import STOPPING_OPTIONS, CommandLine, Needs, Weighting
from engine.api.descriptions import Description, RunDescription
from engine.api.models import ChatRequest, Completion, Message
from engine.api.options import Option
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores, Summary
from engine.datasets.rows import Data, Dataset
from engine.digests import digest
from engine.errors import InputError, NoResponse, unknown
from engine.tasks import gather

_TOP_LOGPROBS = 5

Order = tuple[int, int]
"""Which of a pair's answers is shown first, and which second."""


class Pair(Struct, frozen=True, omit_defaults=True):
    """Two models' answers to one prompt. A baseline comes second."""

    prompt: list[Message]
    models: tuple[str, str]
    answers: tuple[str, str]
    cut_off: tuple[str, ...] = ()
    """The models whose answers reached their token limit. They are judged as they are."""
    failed: tuple[str, ...] = ()


class Arena(Panel, kw_only=True, frozen=True):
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
    verbatim: Annotated[bool, Option("Do not add how to write the verdict to the prompt.")] = False
    split: Annotated[str | None, Option("One split of a Hub set.", "input")] = None

    command_line = CommandLine(without=(*STOPPING_OPTIONS, "n_containers"))
    ranks_models = True

    def needs(self) -> Needs:
        if len(self._files) < 2:
            raise InputError("`answers` takes a file for each of two or more models")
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
                samples = {
                    model: [self._answer(each, prompt) for each in answers.of(model, number)]
                    for model in self._files
                }
                for item in self._pairs(prompt, samples, data):
                    yield item

    async def evaluate(self, item: Item[Pair], ports: Ports) -> Outcome:
        pair, orders = item.data, self._orders(item)
        if pair.failed:
            raise NoResponse(f"the request to {pair.failed[0]} failed")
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

        tally = Tally(self._files, self._baseline, self.seed)
        for result in results:
            tally.add(result)
        return self._without_biased_figures(tally.scores())

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        raise InputError("an arena ends in a ranking")

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        return descriptions.describe(result, data)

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

    def _answer(self, response: Response, prompt: Prompt) -> Response:
        if response.problem:
            return response
        reply = self._responses.read(response, prompt.turns)
        return Response(reply.answer, reply.finish)

    @cached_property
    def _responses(self) -> Responses:
        return Responses(end=self.reasoning_marker)

    @cached_property
    def _files(self) -> dict[str, File]:
        return by_name(self.answers)

    @cached_property
    def _baseline(self) -> str | None:
        """The baseline's name, whether the user gave that or its file."""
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

    def _pairs(
        self, prompt: Prompt, samples: Mapping[str, Sequence[Response]], data: Data
    ) -> Iterator[Item[Pair]]:
        """One prompt's items. An id names only its two models, so a model can be added later."""
        for a, b in self._opponents:
            turns, metadata = prompt.shown_for(a, b)
            players, task = " vs ".join(sorted((a, b))), (prompt.turns, a, b)
            for attempt, (first, second) in enumerate(_paired_samples(samples[a], samples[b]), 1):
                sides = {a: first, b: second}
                if absent := [
                    m for m, side in sides.items() if side.problem in ("missing", "null")
                ]:
                    data.skip(f"pairs with no answer from {absent[0]}")
                    continue
                cut_off = tuple(model for model, side in sides.items() if side.finish == "length")
                failed = tuple(model for model, side in sides.items() if side.problem)
                yield Item(
                    f"{prompt.id}/{players}",
                    Pair(turns, (a, b), (first.text or "", second.text or ""), cut_off, failed),
                    attempt,
                    subset=f"{a} vs {b}",
                    group=prompt.group,
                    task=task,
                    origin=prompt.row.origin if prompt.row else f"the prompt {prompt.id}",
                    metadata=metadata,
                    key=prompt.key and f"{prompt.key}/{players}",
                )

    def _orders(self, item: Item[Pair]) -> list[Order]:
        """Both orders, or one that is drawn by the models' names, whichever is the baseline."""
        if self.orders == "all":
            return [(1, 0), (0, 1)]
        a, b = item.data.models
        first = (int(digest((self.seed, item.known_as, item.attempt)), 16) + (a > b)) % 2
        return [(first, 1 - first)]

    async def _poll(self, pair: Pair, order: Order, ports: Ports) -> list[Ballot]:
        text = self._template.render(pair.prompt, *(pair.answers[side] for side in order))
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


def _paired_samples(
    a: Sequence[Response], b: Sequence[Response]
) -> Iterator[tuple[Response, Response]]:
    """Pair two models' samples by number. The model with fewer repeats them."""
    a, b = a or [MISSING], b or [MISSING]
    return ((a[n % len(a)], b[n % len(b)]) for n in range(max(len(a), len(b))))


def _match_of(games: Sequence[Game | None], orders: Sequence[Order]) -> Game | None:
    """The first model's share over all orders, or `None` unless each order has a verdict."""
    played = [(game, order) for game, order in zip(games, orders, strict=True) if game]
    battles = sum(game.battles for game, _ in played)
    won = sum(game.battles * abs(order[0] - game.share) for game, order in played)
    return Game(won / battles, battles) if all(games) else None
