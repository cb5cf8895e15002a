"""What the two versions share when the judge is a chat model."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace

from checkers.judging.audit import Audit
from checkers.judging.candidates import MOST_SHOWN, Candidates, placements
from checkers.judging.descriptions import describe_candidates
from checkers.judging.panel import Panel
from checkers.judging.prompts import GENERAL, Modifier, OwnPrompts, Prompts
from checkers.judging.routing import PanelMember, judge_for, modifier_of
from checkers.options import Split
from checkers.rewardbench.data.pairs import PRIOR_SETS, C
from checkers.rewardbench.judging.outcomes import is_tie, rank, rate
from checkers.rewardbench.publishing import delivery
from checkers.rewardbench.publishing.leaderboard import Entry, joined
from engine.api import options
from engine.api.benchmark import FinishedRun, Needs
from engine.api.descriptions import Description
from engine.api.options import Option
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores
from engine.datasets.rows import Data
from engine.errors import InputError

_MOST_EXCHANGES = 2
_UNSEEN = "rejected answers after the third, which only --score-w-ratings shows to a judge"
_ORGANISATIONS = {"openai": "openai", "anthropic": "anthropic", "gemini": "google"}
_FIXED_BY_THE_LEADERBOARD = (
    "modifier",
    "orders",
    "votes",
    "temperature",
    "top_p",
    "max_tokens",
    "reasoning_effort",
)


class JudgeStatistics:
    """Collects statistics about the judges while the results are read for scoring."""

    def __init__(self) -> None:
        self.audit = Audit()
        self.answered = self.ratings = self.unreadable_ratings = 0

    def watch(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            detail = result.detail
            self.answered += bool(detail)
            if "votes" in detail:
                self.audit.add_ranking(detail, result.group)
            elif detail:
                votes = [vote for of_answer in detail["ratings"] for vote in of_answer]
                self.audit.add_conflicts(votes, "rating")
                values = [vote["rating"] for vote in votes]
                self.ratings += len(values)
                self.unreadable_ratings += values.count(None)
            yield result

    def notes(self, votes: int) -> Iterator[str]:
        if self.ratings and votes > 1:
            yield "An answer's rating is the mean of the ensemble's readable ratings."
        if self.unreadable_ratings:
            yield f"Unreadable ratings: {self.unreadable_ratings:,} of {self.ratings:,}."
        yield from self.audit.notes()


def comparability(obstacles: list[str]) -> str:
    if obstacles:
        return f"Not comparable with the leaderboard: {'; '.join(obstacles)}."
    return "The reference figures are comparable with the leaderboard."


class GenerativeRewardBench(Panel, kw_only=True, frozen=True):
    split: Split = None
    score_w_ratings: Annotated[bool, Option("Rate each answer alone, from 1 to 10.")] = False
    orders: Annotated[
        Literal["one", "all"], Option("Show the answers in one seeded order, or in all.")
    ] = "one"
    modifier: Annotated[
        Modifier | None,
        Option("The prompt's format (default: by each model's name).", flags=("--model_modifier",)),
    ] = None
    prompts: Annotated[
        Path | None, Option("A rewardbench wheel or checkout, for its wording.", "input")
    ] = None
    no_system_prompt: Annotated[bool, Option("Put the instructions in the user message.")] = False

    debug: delivery.Debug = False
    output_dir: delivery.OutputDir = None
    metrics_file: delivery.MetricsFile = None
    disable_beaker_save: delivery.DisableBeakerSave = False
    do_not_save: delivery.DoNotSave = False
    results_repo: delivery.ResultsRepo = None
    push_results_to_hub: delivery.PushResults = False
    hf_entity: delivery.HfEntity = None
    hf_name: delivery.HfName = None
    upload_model_metadata_to_hf: delivery.UploadMetadata = False
    wandb_run: delivery.WandbRun = None

    command_line = replace(
        Panel.command_line,
        sections=delivery.HELP_SECTION,
        aliases={"--num_threads": "n_concurrent"},
    )
    _version: ClassVar[int]
    _chance: ClassVar[float]
    _full_size: ClassVar[int]

    def needs(self) -> Needs:
        needs = super().needs()
        if self.score_w_ratings and self.orders == "all":
            raise InputError("`orders` is for ranking: an answer that is rated is shown alone")
        if self.score_w_ratings and self.lazy_votes:
            raise InputError("`lazy_votes` does not apply to ratings: each one moves the mean")
        if self.upload_model_metadata_to_hf and not (
            len(self._judges) == 1 and "/" in self._judges[0].route.name
        ):
            raise InputError("`upload_model_metadata_to_hf` needs one model, named by its Hub id")
        _ = self._prompts  # read here, off the event loop
        delivery.check(self)
        return needs

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "prompt": self._prompt_digest}

    async def evaluate(self, item: Item[Candidates], ports: Ports) -> Outcome:
        voters = self._judges_in_turn(ports)
        if self.score_w_ratings or is_tie(item):
            return await rate(voters, self._prompts, item, ports)
        orders = placements(self.seed, item, every=self.orders == "all")
        return await rank(voters, self._prompts, item.data, orders, ports, lazily=self.lazy_votes)

    def summarize(self, results: Iterable[Result]) -> Scores:
        statistics = JudgeStatistics()
        scores = self._score(statistics.watch(results))
        obstacles = list(self._obstacles(scores, statistics))
        detail = {
            "mode": self._mode,
            "modifiers": {judge.name: judge.modifier for judge in self._judges},
            "prompts": options.recorded(self)["prompts"] or "own",
            "prompt_digest": self._prompt_digest,
            "comparable": not obstacles,
            **statistics.audit.detail(),
            "unreadable_ratings": statistics.unreadable_ratings,
        }
        scores = replace(
            scores,
            audit=statistics.audit.estimates(),
            notes=[*scores.notes, *statistics.notes(self.panel_size), comparability(obstacles)],
            detail=scores.detail | detail,
        )
        return self._without_biased_figures(scores)

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        return describe_candidates(result, data)

    def write_files(self, run: FinishedRun) -> None:
        run = delivery.as_permitted(self, run)
        judges, dataset = self._judges, options.recorded(self)["dataset"] or self._default_set
        name, kind = _leaderboard_name(judges[0]), "Generative RM"
        if len(judges) > 1:
            name, kind = "PoLL/" + "_".join(j.route.name for j in judges), "Generative RM PoLL"
        entry = Entry(
            name=name,
            labels={"model": name, "model_type": kind, "mode": self._mode},
            leaderboard_labels={"chat_template": self.chat_template},
            version=self._version,
            pref_sets=self._default_set == PRIOR_SETS,
            is_ranked=self._is_ranked,
        )
        report = delivery.Report(
            model=judges[0].route.name,
            dataset=dataset,
            rows=lambda: (self._columns(result, candidates) for result, candidates in joined(run)),
            entry=entry,
            for_wandb={"model": name, "num_prompts": run.summary.counts.planned},
        )
        delivery.deliver(self, run, report)

    @property
    def _default_set(self) -> str:
        raise NotImplementedError

    def _score(self, results: Iterable[Result]) -> Scores:
        raise NotImplementedError

    def _columns(self, result: Result, candidates: Any) -> Mapping[str, Any]:
        """One row of the scores file."""
        raise NotImplementedError

    @property
    def _mode(self) -> str:
        return "ratings" if self.score_w_ratings else "ranking"

    @property
    def _is_ranked(self) -> bool:
        return not (self.score_w_ratings and self._version == 1)

    @cached_property
    def _judges(self) -> list[PanelMember]:
        judges = []
        for member, name in enumerate(self.member_names):
            modifier = self.modifier or modifier_of(name)
            if self.score_w_ratings or (self._version == 2 and modifier not in GENERAL):
                modifier = "none"
            judges.append(judge_for(self, member, modifier, no_system_prompt=self.no_system_prompt))
        return judges

    def _judges_in_turn(self, ports: Ports) -> list[tuple[int, PanelMember]]:
        return [(member, self._judges[member]) for member in self.voters(ports)]

    @cached_property
    def _prompts(self) -> Prompts:
        if self.prompts is None:
            return OwnPrompts()
        from checkers.rewardbench.judging.reference_prompts import ReferencePrompts

        return ReferencePrompts(Path(self.prompts))

    @cached_property
    def _prompt_digest(self) -> str:
        return self._prompts.digest()

    async def _askable(self, items: AsyncIterator[Item[C]], data: Data) -> AsyncIterator[Item[C]]:
        """Count what a judge will not be shown, and refuse what a prompt has no room for."""
        async for item in items:
            candidates = item.data
            if len(candidates.prompt) != 1 or len(candidates.answers) == 3:
                if self._is_too_long(candidates):
                    data.skip("longer than two exchanges")
                    continue
                self._try_prompts(item)
            unseen = len(candidates.answers) - MOST_SHOWN
            if unseen > 0 and not (self.score_w_ratings or is_tie(item)):
                data.skipped[_UNSEEN] += unseen
            yield item

    def _is_too_long(self, candidates: Candidates) -> bool:
        """The reference leaves these out of its sets, and only our general prompt can show them."""
        return sum(turn.role == "user" for turn in candidates.prompt) > _MOST_EXCHANGES and (
            self._default_set == PRIOR_SETS
            or self.prompts is not None
            or self.score_w_ratings
            or any(judge.modifier not in GENERAL for judge in self._judges)
        )

    def _try_prompts(self, item: Item[Any]) -> None:
        try:
            if self.score_w_ratings or is_tie(item):
                self._prompts.rating(item.data.prompt, "", ties=False)
                return
            (order,) = placements(self.seed, item, every=False)
            for judge in self._judges:
                self._prompts.ranking(judge.modifier, item.data, order)
        except InputError as error:
            raise InputError(f"{item.origin}: {error}") from None

    def _reference_credit(self, result: Result) -> float | None:
        """The reference credits a failed call as it does a reply with no verdict."""
        return self._chance if result.status == "error" else result.reference_score

    def _obstacles(self, scores: Scores, statistics: JudgeStatistics) -> Iterator[str]:
        """Why the reference figure may not be set beside the leaderboard's."""
        if self.prompts is None:
            yield "the prompt is our own"
            return
        if not self._prompts.is_the_leaderboards:
            yield "the wording in --prompts is not that of release 0.1.4"
        if not self._is_ranked:
            yield "version 1 lists no ratings"
        declared = options.fields(type(self))
        for name in _FIXED_BY_THE_LEADERBOARD:
            if getattr(self, name) != declared[name].default:
                yield f"`{name}` is set"
        if "overall" not in scores.metrics or statistics.answered != self._full_size:
            yield f"the rows answered are not RewardBench's {self._full_size:,}"


def _leaderboard_name(judge: PanelMember) -> str:
    organisation, model = _ORGANISATIONS.get(judge.route.provider), judge.route.name
    return f"{organisation}/{model}" if organisation and "/" not in model else model
