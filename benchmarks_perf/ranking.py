"""The arena's ranking and the judge's correction: speed, agreement with peers, and coverage."""

import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks_perf.measure import PEER_PYTHON, ROOT, measure, reference_data, report
from benchmarks_perf.ranking_simulation import (
    alpaca_eval_matches,
    correction_trials,
    ranking_coverage,
    simulated,
)
from checkers import Arena
from checkers.arena.bradley_terry import Fit, Floats, Matches, fit, standings
from checkers.judge.correction import Correction
from engine import ChatRequest, Completion, Engine
from engine.storage.folder import SavedRun

MODELS, PROMPTS, TARGET = 100, 1000, 10.0
TRIALS = 1000


class RandomJudge:
    in_hand = 256

    async def complete(self, request: ChatRequest) -> Completion:
        return Completion(random.choice(["[[A>>B]]", "[[A>B]]", "[[A=B]]", "[[B>A]]", "[[B>>A]]"]))


def peer(name: str, **arrays: Any) -> Any:
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **arrays)
        script = ROOT / "benchmarks_perf/peers/ranking.py"
        return json.loads(measure([PEER_PYTHON, script, name, file.name]).stdout)


def recorded(name: str) -> list[dict[str, Any]]:
    return list(map(json.loads, (reference_data() / "judging" / name).read_text().splitlines()))


def rank(matches: Matches, style: Floats, baseline: int | None) -> tuple[Fit, float]:
    """Both fits, with their intervals and ranks, and the seconds that they took."""
    started = time.perf_counter()
    for features in (None, style):
        standings(fitted := fit(matches, features), baseline, 0)
    return fitted, time.perf_counter() - started


def differences(fitted: Fit, theirs: dict[str, Any]) -> str:
    contrast = np.eye(len(fitted.strengths))[1:] - np.eye(len(fitted.strengths))[0]
    text = f"log-odds {np.abs(contrast @ fitted.strengths - theirs['strengths']).max():.1e}"
    if "errors" not in theirs:
        return text
    errors = np.sqrt(np.diag(contrast @ fitted.covariance @ contrast.T))
    return f"{text}, errors {np.abs(errors - theirs['errors']).max():.1e}"


def time_a_saved_run(folder: Path) -> None:
    random.seed(0)
    for model in range(MODELS):
        texts = ("- **A** point.\n" * random.randint(1, 9) for _ in range(PROMPTS))
        rows = (json.dumps({"prompt": f"Q{n}", "response": text}) for n, text in enumerate(texts))
        (folder / f"m{model}.jsonl").write_text("\n".join(rows))
    arena = Arena(model=RandomJudge(), answers=sorted(folder.iterdir()), baseline="m0")

    async def play() -> None:
        async with Engine() as engine:
            await engine.run(arena, folder / "run")

    asyncio.run(play())
    started = time.perf_counter()
    with SavedRun(folder / "run") as run:
        assert len(arena.summarize(run.results).detail["ranking"]) == MODELS
    seconds = time.perf_counter() - started
    report("ranking a saved run, against a baseline", f"{seconds:.2f} s", seconds < TARGET)


def time_the_fit() -> None:
    draw, strengths = np.random.default_rng(0), np.linspace(0, 3, MODELS)
    matches, style = simulated(draw, strengths, PROMPTS, baseline=True, effect=0.5)
    fitted, seconds = rank(matches, style, 0)
    theirs = peer("statsmodels", **vars(matches), style=style)
    report("the two fits alone", f"{seconds:.2f} s", seconds < TARGET)
    report(
        "  statsmodels", f"{theirs['seconds']:.1f} s, {theirs['seconds'] / seconds:.0f} times ours"
    )
    report("  largest differences", differences(fitted, theirs))
    matches, style = simulated(draw, strengths, PROMPTS, baseline=False, effect=0.5)
    seconds = rank(matches, style, None)[1]
    report(
        f"the two fits, all play all ({len(matches.a):,} pairs)",
        f"{seconds:.2f} s",
        seconds < TARGET,
    )


def compare_fits() -> None:
    matches, style = alpaca_eval_matches(recorded("alpaca_eval_preferences.jsonl"))
    theirs = peer("statsmodels", **vars(matches), style=style)
    report("AlpacaEval with style, beside statsmodels", differences(fit(matches, style), theirs))
    matches, style = simulated(np.random.default_rng(0), np.linspace(0, 3, 20), 200, baseline=False)
    theirs = peer("evalica", **vars(matches), style=style)
    report("20 models, all play all, beside evalica", differences(fit(matches), theirs))


def check_coverage() -> None:
    for prompts in (30, 300):
        for baseline in (True, False):
            for controlled in (False, True):
                rates, ranks = ranking_coverage(
                    TRIALS, prompts, baseline=baseline, controlled=controlled
                )
                what = f"{'baseline' if baseline else 'all play all'}{', style' * controlled}"
                report(f"coverage, {prompts} prompts, {what}", f"{rates:.1%}; ranks {ranks:.1%}")


def check_correction() -> None:
    rows = recorded("human_and_judges.jsonl")
    population = [(float(row["gpt-4-turbo"] > 0.5), float(row["human"])) for row in rows]
    for labels in (50, 100, 300):
        covered, ours, alone = correction_trials(population, labels, 2000, TRIALS)
        figures = f"{covered:.1%}; error {100 * ours:.1f}, alone {100 * alone:.1f}"
        report(f"corrected score, {labels} labels on 2,000 rows: coverage", figures)
    correction, (verdicts, human) = Correction(), np.array(population).T
    for number, (verdict, label) in enumerate(population):
        correction.add(verdict, label if number < 100 else None, None)
    estimate = correction.estimate()
    assert estimate
    low, high = peer("ppi", labels=human[:100], judged=verdicts[:100], unlabelled=verdicts[100:])
    report("its interval from 100 labels of 500", f"{estimate.low:.4f} to {estimate.high:.4f}")
    report("  ppi-python", f"{low:.4f} to {high:.4f}")


if __name__ == "__main__":
    print(f"{MODELS} models on {PROMPTS:,} prompts")
    with tempfile.TemporaryDirectory() as scratch:
        time_a_saved_run(Path(scratch))
    time_the_fit()
    compare_fits()
    check_coverage()
    check_correction()
