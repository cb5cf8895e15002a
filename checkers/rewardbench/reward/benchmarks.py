"""RewardBench, versions 1 and 2, with reward models."""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import convert, to_builtins
from msgspec.structs import replace

from checkers.conversations.columns import column_of, prompt_in
from checkers.rewardbench.data import best_of, pairs
from checkers.rewardbench.data.reward_rows import RewardRow, is_pair, read_candidates
from checkers.rewardbench.publishing import delivery
from checkers.rewardbench.publishing.leaderboard import Entry, safe_path
from checkers.rewardbench.reward import files
from checkers.rewardbench.reward.options import PRESETS, RewardBenchmark
from checkers.rewardbench.reward.summary import Rewards, Setups
from checkers.rewardbench.scoring.best_of import best_of_outcome, best_of_weights, summarize_best_of
from checkers.rewardbench.scoring.sections import SECTIONS, Credits, headline_weights
from engine.api.benchmark import FinishedRun, Needs, Weighting
from engine.api.descriptions import Answered
from engine.api.models import Message, saved_reply
from engine.api.options import Count, Option
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores, Summary
from engine.datasets.rows import Data, Dataset, fields_present
from engine.errors import InputError

_LEADERBOARD_PRESETS = ("run_rm", "run_dpo")


class RewardBench(RewardBenchmark, kw_only=True, frozen=True):
    """RewardBench: a reward model must score the chosen answer above the rejected one.

    Rows with `messages`, or with a list `output` of candidates, are scored without an accuracy.

    Example: engine run rewardbench --model baseline/length --dataset pairs.jsonl
    """

    preset: Annotated[
        Literal["rewardbench", "run_rm", "run_dpo", "run_bon"],
        Option("The original command whose defaults and files are wanted."),
    ] = "rewardbench"
    pref_sets: Annotated[bool, Option("Run the prior preference sets.", "input")] = False
    prioritize_scoring: Annotated[
        bool, Option("Score `messages` even if the rows also hold pairs.", "input")
    ] = False
    best_of: Annotated[Count, Option("How many of a row's candidates to score.", "input")] = 16
    force_truncation: Annotated[bool, Option("Cut texts from the left, to 512 tokens.")] = False
    load_json: Annotated[bool, Option("Not needed: a file is known as one.", "operation")] = False
    save_all: Annotated[bool, Option("Also write MODEL_all.jsonl.", "operation")] = False

    def needs(self) -> Needs:
        if self.preset == "run_bon" and self.dataset is None:
            raise InputError("the candidates of run_bon are not public: give your own `dataset`")
        preset = PRESETS[self.preset]
        preset = replace(preset, truncates=preset.truncates or self.force_truncation)
        return self._needs_under(
            preset,
            allow_pairwise=self.preset != "run_bon",
            is_leaderboards=self._source.is_leaderboards,
        )

    def items(self, data: Data) -> AsyncIterator[Item[RewardRow]]:
        items = read_candidates(
            data, self._source, prioritize_scoring=self.prioritize_scoring, best_of=self.best_of
        )
        return self.first_items(items, delivery.DEBUG_ROWS) if self.debug else items

    async def evaluate(self, item: Item[RewardRow], ports: Ports) -> Outcome:
        found = await ports.assess(item.data.conversations())
        credit = float(found.scores[0] > found.scores[1]) if item.data.kind == "pair" else None
        detail = {"scores": found.scores, **found.detail}
        return Outcome(score=credit, reference_score=credit, detail=detail)

    def summarize(self, results: Iterable[Result]) -> Scores:
        credits, rewards, setups = Credits(), Rewards(), Setups()
        for result in setups.watch(results):
            scores = result.detail.get("scores", ())
            if not is_pair(result):
                rewards.add(scores)
                continue
            credits.add(result.subset, result.score, result.group)
            if scores:
                rewards.add_pair(*scores)
        subsets = credits.subsets()
        figures = Scores(
            metrics=credits.metrics(),
            subsets=subsets,
            reference_metrics=credits.reference_metrics(),
            reference_subsets=subsets,
            notes=[*credits.notes(), *rewards.notes()],
            detail={"rewards": rewards.figures()},
        )
        return setups.added_to(figures)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        return headline_weights(subsets)

    def write_files(self, run: FinishedRun) -> None:
        run = delivery.as_permitted(self, run)
        if not run.summary.counts.scored:
            return  # a model that failed to load must not replace good files with zeros
        outline = self._outline(run.summary)
        report = delivery.Report(
            model=self._model_id,
            revision=self._subject[1],
            dataset=_name(self._source.dataset),
            rows=partial(files.output_rows, run),
            for_wandb=outline,
        )
        if outline and self.preset in _LEADERBOARD_PRESETS:
            entry = self._entry(run.summary)
            is_dpo = entry.labels["model_type"].startswith("DPO")
            rows = partial(files.pair_rows, run, is_dpo=is_dpo)
            report = replace(report, entry=entry, rows=rows)
        elif root := self.output_dir or run.folder:
            self._write_outputs(root, run, outline)
        delivery.deliver(self, run, report)

    @classmethod
    def samples_of(cls, result: Result, data: Any, row: Any) -> Iterator[Answered]:
        conversations = convert(data, RewardRow).conversations() if data else ()
        for (*prompt, last), score in zip(conversations, result.detail["scores"], strict=False):
            if prompt and last.role == "assistant":
                reply = saved_reply(last.content)
                yield Answered(prompt, [Message(last.role, reply.answer)], score, reply.finish)

    def reward_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Only the conversation is kept, as a training set may also hold pairs or candidates."""
        if "response" not in row:
            raise InputError(f"missing the field `response`{fields_present(row)}")
        asked: dict[str, Any] = {
            name: row[name] for name in ("prompt", "system", "tools") if name in row
        }
        turns = [*prompt_in(asked), *column_of(row, "response", "assistant")]
        return {"messages": to_builtins(turns), "subset": row.get("subset")}

    def reward_of(self, result: Result) -> float | None:
        score: float | None = result.detail["scores"][0] if result.status == "scored" else None
        return score

    @property
    def _source(self) -> pairs.Source:
        return pairs.Source.of(self.dataset, split=self.split, pref_sets=self.pref_sets)

    def _outline(self, summary: Summary) -> dict[str, Any]:
        """The content of MODEL.json. Rows that are not pairs have none."""
        if "accuracy" not in summary.metrics:
            return {}
        subsets = {name: figure.value for name, figure in summary.subsets.items()}
        return {
            "accuracy": summary.metrics["accuracy"].value,
            "num_prompts": summary.counts.planned,
            "model": self._model_id,
            "ref_model": self.ref_model,
            "tokenizer": self.tokenizer or self._model_id,
            "chat_template": self.chat_template,
            "extra_results": None if summary.metrics.keys().isdisjoint(SECTIONS) else subsets,
        }

    def _write_outputs(self, root: Path, run: FinishedRun, outline: dict[str, Any]) -> None:
        name = safe_path(self._model_id)
        files.write_lines(root / f"{name}_outputs.jsonl", files.output_rows(run))
        if not outline:
            files.write_best_of(root, name, run)
            return
        # In the run's folder, a model called `run` or `summary` must not replace those files.
        is_taken = root == run.folder and name in ("run", "summary")
        files.write_lines(root / f"{name}{'_' * is_taken}.json", [outline])
        if self.save_all:
            files.write_lines(root / f"{name}_all.jsonl", files.score_pairs(run))

    def _entry(self, summary: Summary) -> Entry:
        labels = _labels(self, summary)
        is_dpo = labels["model_type"].startswith("DPO")
        return Entry(
            name=self._model_id + ("_ref_free" if is_dpo and not self.ref_model else ""),
            labels=labels,
            leaderboard_labels={"ref_model": self.ref_model} if is_dpo else {},
            pref_sets=self._source.splits_are_subsets,
            has_scores=not summary.detail.get("setup", {}).get("pairwise"),
        )


class RewardBench2(RewardBenchmark, kw_only=True, frozen=True):
    """RewardBench 2: a reward model must score the right answer above several wrong ones.

    Example: engine run rewardbench2 --model Skywork/Skywork-Reward-V2-Qwen3-0.6B
    """

    def needs(self) -> Needs:
        is_usual = self.dataset is None or _name(self.dataset) == best_of.V2_SET
        return self._needs_under(PRESETS["run_v2"], allow_pairwise=False, is_leaderboards=is_usual)

    def items(self, data: Data) -> AsyncIterator[Item[best_of.BestOf]]:
        items = best_of.read_rows(data, self.dataset, split=self.split)
        return best_of.first(items, delivery.DEBUG_ROWS) if self.debug else items

    def first_items(self, items: AsyncIterator[Item[Any]], count: int) -> AsyncIterator[Item[Any]]:
        return best_of.first(items, count)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        return best_of_weights(subsets)

    async def evaluate(self, item: Item[best_of.BestOf], ports: Ports) -> Outcome:
        found = await ports.assess(item.data.conversations())
        outcome = best_of_outcome(item, found.scores)
        return replace(outcome, detail={**outcome.detail, **found.detail})

    def summarize(self, results: Iterable[Result]) -> Scores:
        setups = Setups()
        return setups.added_to(summarize_best_of(setups.watch(results)))

    def write_files(self, run: FinishedRun) -> None:
        run = delivery.as_permitted(self, run)
        if not run.summary.counts.scored:
            return
        revision = self._subject[1]
        name = f"{self._model_id}-{revision}" if revision else self._model_id
        report = delivery.Report(
            model=self._model_id,
            revision=revision,
            dataset=_name(best_of.V2_SET if self.dataset is None else self.dataset),
            rows=partial(files.v2_rows, run),
            entry=Entry(name=name, labels=_labels(self, run.summary) | {"model": name}, version=2),
        )
        delivery.deliver(self, run, report)


def _labels(benchmark: RewardBenchmark, summary: Summary) -> dict[str, Any]:
    setup = summary.detail.get("setup", {})
    return {
        "model": benchmark._model_id,
        "model_type": setup.get("model_type", "Custom Classifier"),
        "chat_template": setup.get("chat_template"),
    }


def _name(dataset: Dataset) -> str:
    return fspath(dataset) if isinstance(dataset, str | PathLike) else "rows"
