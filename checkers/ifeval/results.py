"""From a run's results to its scores, and to the original's output files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from copy import deepcopy
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from checkers.ifeval import reports
from checkers.ifeval.prompts import instructions_in
from checkers.ifeval.reports import LOOSE, STRICT, OutputExample, PassAtKExample, json_line
from checkers.ifeval.tally import Credit, Samples, Tally
from engine.api import reasoning
from engine.api.records import Estimate, Result, Scores
from engine.storage.log import replace_file, replace_json

_NAMED_IN_A_NOTE = 10
_REMARKS = {
    "odd_keywords": (
        "response(s) were checked for a keyword with a stray space or unusual characters, which "
        "can change the verdict; see `odd_keywords` in results.jsonl"
    ),
    "had_reasoning": "response(s) had reasoning, which only the reference figure scores",
}


class _ReasoningDoubts:
    """Counts the saved responses whose reasoning may have been scored."""

    def __init__(self) -> None:
        self._signs = Counter[str]()
        self._only_closed = self._unmarked = 0

    def add(self, detail: Mapping[str, Any]) -> None:
        if sign := detail.get("sign_of_reasoning"):
            self._signs[sign] += 1
        self._only_closed += "only_closing_marker" in detail
        self._unmarked += bool(detail.get("response")) and "had_reasoning" not in detail

    def notes(self) -> Iterator[str]:
        for sign, _ in self._signs.most_common(1):
            yield f"{self._signs.total():,} response(s) {reasoning.advice_for(sign)}"
        if self._only_closed >= self._unmarked > 0:
            yield (
                f"{self._unmarked:,} response(s) lack the marker that ends the others' reasoning. "
                "They were scored whole, though they may have been cut off before the answer."
            )


class _Answered:
    """One prompt's results. A sample with no verdict fails every instruction."""

    def __init__(self, results: list[Result]) -> None:
        self.id = results[0].id
        self.instructions = instructions_in(results[0].group)
        self.results = results
        failed = [False] * len(self.instructions)
        self.strict = [result.detail.get("strict", failed) for result in results]
        self.loose = [result.detail.get("loose", failed) for result in results]

    def as_ours(self) -> tuple[Samples, Samples]:
        """Without the samples that a server failed on."""
        details = [each.detail for each in self.results if each.score is not None]
        return [each["strict"] for each in details], [each["loose"] for each in details]

    def as_reference(self) -> tuple[Samples, Samples]:
        """The reference leaves out what it has no response for."""
        details = [each.detail for each in self.results if each.reference_score is not None]
        verdicts = [detail.get("reference", detail) for detail in details]
        return [each["strict"] for each in verdicts], [each["loose"] for each in verdicts]

    @property
    def prompt(self) -> str:
        return next((each.detail["prompt"] for each in self.results if each.detail), "")

    @property
    def responses(self) -> list[str]:
        return [result.detail.get("response") or "" for result in self.results]


def _by_prompt(results: Iterable[Result]) -> Iterator[_Answered]:
    return (_Answered(list(samples)) for _, samples in groupby(results, attrgetter("id")))


class _Figures:
    def __init__(self, pass_at_k: Mapping[str, Credit]) -> None:
        self.plain = Tally()
        self._tallies = {"": self.plain} | {
            f"{name}_": Tally(credit) for name, credit in pass_at_k.items()
        }

    def add(self, instructions: list[str], strict: Samples, loose: Samples) -> None:
        for tally in self._tallies.values() if strict else ():
            tally.add(instructions, strict, loose)

    def metrics(self) -> dict[str, Estimate]:
        groups = (tally.metrics(prefix) for prefix, tally in self._tallies.items())
        return {name: estimate for group in groups for name, estimate in group.items()}


def summarize(results: Iterable[Result], pass_at_k: Mapping[str, Credit]) -> Scores:
    ours = theirs = _Figures(pass_at_k)  # one, until a verdict differs
    missing: list[str] = []
    remarks: Counter[str] = Counter()
    doubts = _ReasoningDoubts()
    for prompt in _by_prompt(results):
        own, original = prompt.as_ours(), prompt.as_reference()
        if theirs is ours and own != original:
            theirs = deepcopy(ours)
        ours.add(prompt.instructions, *own)
        if theirs is not ours:
            theirs.add(prompt.instructions, *original)
        if "missing" in prompt.results[0].detail:
            missing.append(prompt.id)
        for result in prompt.results:
            for remark in result.detail.keys() & _REMARKS:
                remarks[remark] += 1
            doubts.add(result.detail)
    return Scores(
        metrics=ours.metrics(),
        subsets=ours.plain.strict.subsets(),
        reference_metrics=theirs.metrics(),
        reference_subsets=theirs.plain.strict.subsets(),
        notes=[*_notes(missing, remarks), *doubts.notes()],
        detail={"missing": missing, "loose_subsets": ours.plain.loose.subsets()},
    )


def _notes(missing: list[str], remarks: Counter[str]) -> Iterator[str]:
    if missing:
        named = ", ".join(missing[:_NAMED_IN_A_NOTE])
        more = " and more, listed in summary.json" if len(missing) > _NAMED_IN_A_NOTE else ""
        yield (
            f"{len(missing):,} prompt(s) have no response. They fail here, and the reference "
            f"figure leaves them out: {named}{more}."
        )
    yield from (f"{remarks[name]:,} {text}." for name, text in _REMARKS.items() if remarks[name])


def write_plain_files(results: Iterable[Result], folder: Path) -> None:
    tally = Tally()
    with ExitStack() as stack:
        strict, loose = (
            stack.enter_context((folder / f"{name}.jsonl").open("wb")) for name in (STRICT, LOOSE)
        )
        for prompt in _by_prompt(results):
            tally.add(prompt.instructions, prompt.strict, prompt.loose)
            strict.writelines(_output_lines(prompt, prompt.strict))
            loose.writelines(_output_lines(prompt, prompt.loose))
    replace_json(folder / "metrics_report.json", reports.full_report(tally))


def _output_lines(prompt: _Answered, samples: Samples) -> Iterator[bytes]:
    head = (prompt.instructions, prompt.prompt)
    for response, follows in zip(prompt.responses, samples, strict=True):
        yield json_line(OutputExample(*head, response, all(follows), list(follows)))


def write_pass_at_k_files(
    results: Iterable[Result], pass_at_k: Mapping[str, Credit], folder: Path
) -> None:
    report: dict[str, Any] = {}
    for name, credit in pass_at_k.items():
        tally = Tally(credit)
        replace_file(folder / f"{name}.jsonl", _pass_at_k_lines(results, tally))
        report[name] = reports.pass_at_k_report(tally)
    replace_json(folder / "pass_at_k_metrics_report.json", report)


def _pass_at_k_lines(results: Iterable[Result], tally: Tally) -> Iterator[bytes]:
    for each in _by_prompt(results):
        scores = tally.add(each.instructions, each.strict, each.loose)
        yield json_line(PassAtKExample(each.instructions, each.prompt, each.responses, *scores))
