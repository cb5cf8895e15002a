"""The `judge` benchmark."""

import logging
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Annotated, Any

from msgspec.structs import replace

from checkers.judge import checklist, descriptions, labels, samples, scores
from checkers.judge.cases import Case, CaseReader, Sources
from checkers.judge.rubric import Rubric
from checkers.judging.answering import AnsweringPanel
from checkers.judging.panel import ask_until_settled, why_undecided
from checkers.judging.verdicts import Scale
from checkers.options import SavedResponses, Split, SystemMessage, Verbatim
from checkers.responses import turns
from checkers.responses.layouts import Response
from checkers.responses.source import TO_BE_WRITTEN, Responses
from engine.api.benchmark import FinishedRun, Needs, Weighting
from engine.api.descriptions import Answered, Description, RunDescription
from engine.api.models import Message
from engine.api.options import Count, Option
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores, Summary
from engine.datasets.rows import Data, Dataset
from engine.errors import InputError, ItemError
from engine.tasks import gather

log = logging.getLogger("engine")


class Judge(AnsweringPanel, kw_only=True, frozen=True):
    """Your own rubric over your own rows. Give one of --choices, --scale, --schema and --checklist.

    Examples:
      engine run judge --model openai/gpt-6-sol --dataset rows.csv \\
          --template rubric.j2 --choices pass fail --label human
      engine run judge --model openai/gpt-6-sol --dataset rows.jsonl \\
          --generate openai/gpt-6-luna --checklist rubrics
    """

    template: Annotated[
        str | PathLike[str] | None,
        Option("A Jinja template, or its file.", "input", written=str | None),
    ] = None
    system: SystemMessage = None
    choices: Annotated[
        Sequence[str] | None,
        Option(
            "The verdict is one of these. The first scores 1.",
            written=list[str] | None,
            value_name="NAME",
        ),
    ] = None
    scale: Annotated[
        str | Sequence[float] | None,
        Option(
            "The verdict is a number from LOW to HIGH.",
            written=str | list[str | float] | None,
            value_name="N",
        ),
    ] = None
    schema: Annotated[
        str | PathLike[str] | Mapping[str, Any] | None,
        Option("The verdict fits this JSON schema.", "input", written=str | dict[str, Any] | None),
    ] = None
    field: Annotated[str | None, Option("The schema's field that is voted on and scored.")] = None
    checklist: Annotated[
        str | None,
        Option(
            "The column of criteria, each judged yes or no.",
            "input",
            written=str | None,
            value_name="COLUMN",
        ),
    ] = None
    credit: Annotated[
        str | Sequence[str] | Mapping[str, float] | None,
        Option(
            "Choices' scores from 0 to 1, such as tie=0.5.",
            "input",
            written=str | list[str] | dict[str, float] | None,
        ),
    ] = None
    verbatim: Verbatim = False
    responses: SavedResponses = None
    label: Annotated[
        str | None,
        Option(
            "The column with the right verdict, for all rows or a few.",
            "input",
            value_name="COLUMN",
        ),
    ] = None
    labels: Annotated[
        Dataset | None,
        Option(
            "A file of `id` and `label` for a few rows.",
            "input",
            written=str | None,
            value_name="DATA",
        ),
    ] = None
    draw: Annotated[
        Count | None, Option("Write N random rows to be labelled, for --labels.", "operation")
    ] = None
    split: Split = None

    def needs(self) -> Needs:
        if not (self.template or self.checklist):
            raise InputError("`template` is required")
        if self.dataset is None:
            raise InputError("`dataset` is required: the rows to judge")
        if self.generate is not None and self.responses is not None:
            raise InputError("give `generate` or `responses`, and not both")
        kinds = (self.choices, self.scale, self.schema, self.checklist)
        if sum(given is not None for given in kinds) != 1:
            raise InputError(
                "give exactly one of `choices`, `scale` and `schema`, or a `checklist`"
            )
        if self.checklist and any((self.label, self.labels, self.draw, self.credit)):
            raise InputError("`label`, `labels`, `draw` and `credit` do not apply to a `checklist`")
        if isinstance(self._rubric.kind, Scale) and self.lazy_votes:
            raise InputError("`lazy_votes` does not apply to ratings: each one moves the mean")
        if self.checklist:
            self._rubric.require_shown("criterion")
        if self._sources.adds_responses:
            self._rubric.require_shown("response")
        return super().needs()

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "prompt": self._rubric.digest()}

    def items(self, data: Data) -> AsyncIterator[Item[Case]]:
        return CaseReader(self._sources, self._rubric, self._responses, data).items()

    async def evaluate(self, item: Item[Case], ports: Ports) -> Outcome:
        case, rubric = item.data, self._rubric
        if case.later_turns:
            return await self._judge_turns(case, item.origin, ports)
        if (response := case.response(rubric)) is None:
            return await self._grade(case, case.questions(rubric, item.origin), ports)
        reply = await self._responses.reply(response, case.asked, ports)
        outcome = await self._judge(case, Response(reply.answer, reply.finish), item.origin, ports)
        if not case.prompt:
            return outcome
        written = {"prompt": case.prompt, "response": reply.answer, "finish": reply.finish}
        return replace(outcome, detail=outcome.detail | written)

    def summarize(self, results: Iterable[Result]) -> Scores:
        found, endings = self._figures(results), scores.Endings(results)
        if endings.has_turns:
            found = self._with_turns(found, results)
        notes = endings.notes(can_ask_again=bool(self._answerer))
        found = replace(found, notes=[*found.notes, *notes])
        return self._without_biased_figures(found)

    def write_files(self, run: FinishedRun) -> None:
        if not (run.folder and (size := self.draw)):
            return
        path, column = run.folder / f"to_label_{size}.csv", self._sources.label_column
        if not run.summary.complete:
            log.warning("The rows to label will be drawn once the run is complete.")
            return
        if not path.exists():  # it may hold someone's labels by now
            labels.write_sample(path, _judged_rows(run, self._responses), size, self.seed, column)
        log.info("Fill in `%s` in %s, and add --labels %s.", column, path, path)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        if self.checklist:
            raise InputError("a checklist's items can score below 0")
        return Weighting()

    @classmethod
    def score_of(cls, result: Result) -> float | None:
        """A checklist's score is not clipped, so that a worse answer always earns less."""
        score: float | None = result.detail.get("raw_score", result.score)
        return score

    @classmethod
    def subsets_of(cls, result: Result) -> Mapping[str, float | None]:
        if "tags" in result.metadata:
            return checklist.scores_by_tag(result)
        return super().subsets_of(result)

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        if turns.BY_TURN not in result.detail:
            return descriptions.describe(result, data)
        each = [descriptions.describe(turn, None) for turn in turns.turns_of(result)]
        whole = turns.without_turns(result)
        if data and (saved := data.get("saved")):
            whole.detail["response"] = [
                each.get("text") for each in (saved, *saved.get("later", ()))
            ]
            data = {name: data[name] for name in data if name != "saved"}
        return turns.describe_turns(descriptions.describe(whole, data), each)

    @classmethod
    def describe_run(cls, summary: Summary) -> RunDescription:
        return descriptions.describe_run(summary)

    @classmethod
    def samples_of(cls, result: Result, data: Any, row: Any) -> Iterable[Answered]:
        score = cls.score_of(result)
        return () if score is None or not data else samples.samples_of(result, score, data, row)

    def reward_row(self, row: dict[str, Any]) -> dict[str, Any]:
        if self._sources.adds_responses:
            raise InputError(
                "a reward scores the row's `response`: leave out `generate` and `responses`"
            )
        return row

    def reward_of(self, result: Result) -> float | None:
        """A response that was cut off earns 0. If the judge failed, there is no reward."""
        return self.score_of(result)

    @cached_property
    def _responses(self) -> Responses:
        return self._responses_or(self.responses)

    @cached_property
    def _rubric(self) -> Rubric:
        return Rubric(
            template=self.template,
            system=self.system,
            verbatim=self.verbatim,
            choices=self.choices,
            scale=self.scale,
            schema=self.schema,
            field=self.field,
            checklist_column=self.checklist,
            credit=self.credit,
            awaits_responses=self.generate is not None,
        )

    @cached_property
    def _sources(self) -> Sources:
        return Sources(
            dataset=self.dataset,
            split=self.split,
            limit=self.limit,
            label=self.label or None,
            labels=self.labels,
            draws=bool(self.draw),
            adds_responses=self.generate is not None or self.responses is not None,
        )

    async def _judge(self, case: Case, answer: Response, origin: str, ports: Ports) -> Outcome:
        about = {} if answer.finish == "stop" else {"finish": answer.finish}
        if answer.finish == "length" and not (case.label and (answer.text or "").strip()):
            # With a label, the judge is what is tested, and here it has nothing to go by.
            return Outcome(score=None if case.label else 0.0, status="truncated", detail=about)
        try:
            questions = case.questions(self._rubric, origin, answer.text)
        except InputError as error:  # it rendered before, so this answer alone is the cause
            raise ItemError(str(error)) from None
        outcome = await self._grade(case, questions, ports)
        return replace(outcome, detail=outcome.detail | about) if about else outcome

    async def _judge_turns(self, case: Case, origin: str, ports: Ports) -> Outcome:
        played = await self._responses.play(
            case.saved or TO_BE_WRITTEN, case.asked, case.later_turns, ports
        )
        outcomes = await gather(
            self._judge(case.at(turn, played.before(turn)), answer, origin, ports)
            for turn, answer in enumerate(played.to_grade)
        )
        outcome = turns.combined(outcomes, played.error)
        return outcome if case.saved else replace(outcome, detail=outcome.detail | played.detail)

    def _figures(self, results: Iterable[Result]) -> Scores:
        if self.checklist:
            return checklist.summarize(results)
        return scores.summarize(results, self._rubric, has_labels=bool(self.label))

    def _with_turns(self, of_rows: Scores, results: Iterable[Result]) -> Scores:
        """Every row weighs the same in the headline. The verdicts and the audit are the turns'."""
        of_turns = self._figures(turns.EveryTurn(results))
        metrics = of_rows.metrics | turns.figures_by_turn(results, self.score_of)
        metrics |= {name: each for name, each in of_turns.metrics.items() if name not in metrics}
        return replace(
            of_turns,
            metrics=metrics if of_rows.metrics else {},
            subsets=of_turns.subsets | of_rows.subsets,
        )

    async def _grade(self, case: Case, questions: list[list[Message]], ports: Ports) -> Outcome:
        if case.criteria is not None:
            polls = await gather([self._poll(question, ports) for question in questions])
            return checklist.outcome_of(case.criteria, polls)
        poll = await self._poll(questions[0], ports)
        poll.detail["label"] = case.label
        if (verdict := poll.detail["verdict"]) is None:
            return replace(poll, score=0.0 if case.label else None)
        if case.label is None:
            return replace(poll, score=self._rubric.credit_of(verdict))
        return replace(poll, score=float(self._rubric.kind.category(verdict) == case.label))

    async def _poll(self, question: list[Message], ports: Ports) -> Outcome:
        """The panel's verdict on one question, not yet given its score."""
        rubric = self._rubric
        request = self.request(question, **rubric.request_defaults)
        ballots = await self._ask_voters(request, ports, rubric.read, ask_until_settled)
        verdict = rubric.kind.combine([b.verdict for b in ballots if b.verdict is not None])
        detail = {"verdict": verdict, **self._recorded_votes(ballots)}
        return Outcome(
            status=why_undecided(ballots) if verdict is None else "scored", detail=detail
        )


def _judged_rows(run: FinishedRun, responses: Responses) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each row as the judge saw it, but without its verdict, which would sway a labeller."""
    for item, result in zip(run.items(), run.results, strict=False):
        if result.score is None:
            continue
        saved = item.data.saved
        (fields,) = item.data.views(
            responses.read(saved, item.data.asked).answer
            if saved
            else result.detail.get("response")
        )
        yield (
            item.metadata.get(labels.NAME) or labels.name_for_labels(item.id, item.attempt),
            fields,
        )
