"""What the two versions share when the judge is a chat model."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace

from checkers.panel import Panel
from checkers.rewardbench import publishing
from checkers.rewardbench.judge_summary import Observer, comparability
from checkers.rewardbench.judges import Judge, modifier_of, seat
from checkers.rewardbench.leaderboard import Entry, joined
from checkers.rewardbench.pairs import PRIOR_SETS, C, Contest
from checkers.rewardbench.prompts import OwnWording
from checkers.rewardbench.ranking import Seats, placements, rank
from checkers.rewardbench.rating import is_tie, rate
from checkers.rewardbench.wording import GENERAL, Modifier, Wording
from engine import options
from engine.benchmark import Finished, Needs
from engine.data import Data
from engine.errors import InputError
from engine.options import Option
from engine.ports import Ports
from engine.records import Item, Outcome, Result, Scores

_MOST_EXCHANGES = 2
_FIXED_BY_THE_LEADERBOARD = (
    "modifier",
    "orders",
    "votes",
    "temperature",
    "top_p",
    "max_tokens",
    "reasoning_effort",
)


class Judged(Panel, kw_only=True, frozen=True):
    split: Annotated[str | None, Option("One split of a Hub set.", "input")] = None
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

    debug: publishing.Debug = False
    output_dir: publishing.OutputDir = None
    metrics_file: publishing.MetricsFile = None
    disable_beaker_save: publishing.DisableBeakerSave = False
    do_not_save: publishing.DoNotSave = False
    results_repo: publishing.ResultsRepo = None
    push_results_to_hub: publishing.PushResults = False
    hf_entity: publishing.HfEntity = None
    hf_name: publishing.HfName = None
    upload_model_metadata_to_hf: publishing.UploadMetadata = False
    wandb_run: publishing.WandbRun = None

    _engine_flags: ClassVar[Mapping[str, str]] = {"--num_threads": "n_concurrent"}
    _version: ClassVar[int]
    _chance: ClassVar[float]
    _full_size: ClassVar[int]

    def needs(self) -> Needs:
        needs = super().needs()
        if self.score_w_ratings and self.orders == "all":
            raise InputError("`orders` is for ranking: an answer that is rated is shown alone")
        if self.upload_model_metadata_to_hf and not (
            len(self._judges) == 1 and "/" in self._judges[0].route.name
        ):
            raise InputError("`upload_model_metadata_to_hf` needs one model, named by its Hub id")
        _ = self._wording  # read here, off the event loop
        publishing.check(self)
        return needs

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "prompt": self._prompt_digest}

    async def evaluate(self, item: Item[Contest], ports: Ports) -> Outcome:
        if self.score_w_ratings or is_tie(item):
            return await rate(self._seats, self._wording, item, ports)
        orders = placements(self.seed, item, every=self.orders == "all")
        return await rank(self._seats, self._wording, item.data, orders, ports)

    def summarize(self, results: Iterable[Result]) -> Scores:
        observer = Observer()
        scores = self._score(observer.watch(results))
        obstacles = list(self._obstacles(scores, observer))
        detail = {
            "mode": self._mode,
            "modifiers": {judge.name: judge.modifier for judge in self._judges},
            "prompts": options.recorded(self)["prompts"] or "own",
            "prompt_digest": self._prompt_digest,
            "comparable": not obstacles,
            "unreadable_ratings": observer.unreadable_ratings,
        }
        return replace(
            scores,
            audit=observer.audit.estimates(),
            notes=[*scores.notes, *observer.notes(len(self.seats)), comparability(obstacles)],
            detail=scores.detail | detail,
        )

    def _finish(self, run: Finished) -> None:
        judges, dataset = self._judges, options.recorded(self)["dataset"] or self._default_set
        name, kind = judges[0].listed_as, "Generative RM"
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
        report = publishing.Report(
            model=judges[0].route.name,
            dataset=dataset,
            rows=lambda: (self._columns(result, contest) for result, contest in joined(run)),
            entry=entry,
            for_wandb={"model": name, "num_prompts": run.summary.counts.planned},
        )
        publishing.deliver(self, run, report)

    @property
    def _default_set(self) -> str:
        raise NotImplementedError

    def _score(self, results: Iterable[Result]) -> Scores:
        raise NotImplementedError

    def _columns(self, result: Result, contest: Any) -> Mapping[str, Any]:
        """One row of the scores file."""
        raise NotImplementedError

    @property
    def _mode(self) -> str:
        return "ratings" if self.score_w_ratings else "ranking"

    @property
    def _is_ranked(self) -> bool:
        return not (self.score_w_ratings and self._version == 1)

    @cached_property
    def _judges(self) -> list[Judge]:
        judges = []
        for member, name in enumerate(self.member_names):
            modifier = self.modifier or modifier_of(name)
            if self.score_w_ratings or (self._version == 2 and modifier not in GENERAL):
                modifier = "none"
            judges.append(seat(self, member, modifier, no_system_prompt=self.no_system_prompt))
        return judges

    @cached_property
    def _seats(self) -> Seats:
        return [(member, self._judges[member]) for member in self.seats]

    @cached_property
    def _wording(self) -> Wording:
        if self.prompts is None:
            return OwnWording()
        from checkers.rewardbench.reference_prompts import ReferenceWording

        return ReferenceWording(Path(self.prompts))

    @cached_property
    def _prompt_digest(self) -> str:
        return self._wording.digest()

    async def _askable(self, items: AsyncIterator[Item[C]], data: Data) -> AsyncIterator[Item[C]]:
        """Drop what the reference drops, and refuse what a prompt has no room for."""
        async for item in items:
            contest = item.data
            if len(contest.prompt) > 1 or len(contest.answers) == 3:
                if sum(turn.role == "user" for turn in contest.prompt) > _MOST_EXCHANGES:
                    data.skip("longer than two exchanges")
                    continue
                self._try_prompts(item)
            yield item

    def _try_prompts(self, item: Item[Any]) -> None:
        try:
            if self.score_w_ratings or is_tie(item):
                self._wording.rating(item.data.prompt, "", ties=False)
                return
            (order,) = placements(self.seed, item, every=False)
            for judge in self._judges:
                self._wording.ranking(judge.modifier, item.data, order)
        except InputError as error:
            raise InputError(f"{item.origin}: {error}") from None

    def _reference_credit(self, result: Result) -> float | None:
        """The reference credits a failed call as it does a reply with no verdict."""
        return self._chance if result.status == "error" else result.reference_score

    def _obstacles(self, scores: Scores, observer: Observer) -> Iterator[str]:
        """Why the reference figure may not be set beside the leaderboard's."""
        if self.prompts is None:
            yield "the prompt is our own"
            return
        if not self._wording.is_the_leaderboards:
            yield "the wording in --prompts is not that of release 0.1.4"
        if not self._is_ranked:
            yield "version 1 lists no ratings"
        declared = options.fields(type(self))
        for name in _FIXED_BY_THE_LEADERBOARD:
            if getattr(self, name) != declared[name].default:
                yield f"`{name}` is set"
        if "overall" not in scores.metrics or observer.answered != self._full_size:
            yield f"the rows answered are not RewardBench's {self._full_size:,}"
