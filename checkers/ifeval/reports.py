"""Reports and records in the shapes that the `ifeval` package gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from checkers.grading.samples import Ratio
from checkers.ifeval.tally import Accuracy, Tally

STRICT, LOOSE = "eval_results_strict", "eval_results_loose"

Report = dict[str, dict[str, Any]]

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


@dataclass
class OutputExample:
    instruction_id_list: list[str]
    prompt: str
    response: str
    follow_all_instructions: bool
    follow_instruction_list: list[bool]


@dataclass
class PassAtKExample:
    instruction_id_list: list[str]
    prompt: str
    responses: list[str]
    pass_at_k_score_strict: float
    pass_at_k_score_loose: float


def json_line(record: object) -> bytes:
    return _encode_sorted(record) + b"\n"


def pass_at_k_report(tally: Tally) -> Report:
    return {STRICT: _accuracies(tally.strict), LOOSE: _accuracies(tally.loose)}


def full_report(tally: Tally) -> Report:
    return {STRICT: _in_full(tally.strict), LOOSE: _in_full(tally.loose)}


def _accuracies(accuracy: Accuracy) -> dict[str, Any]:
    return {
        "prompt_accuracy": accuracy.prompts.value,
        "instruction_accuracy": accuracy.instructions.value,
    }


def _in_full(accuracy: Accuracy) -> dict[str, Any]:
    return {
        **_accuracies(accuracy),
        "category_accuracy": _values(accuracy.categories),
        "instruction_accuracy_by_type": _values(accuracy.types),
        "prompt_total": accuracy.prompts.slots,
        "prompt_correct": _count(accuracy.prompts),
        "instruction_total": accuracy.instructions.slots,
        "instruction_correct": _count(accuracy.instructions),
    }


def _values(ratios: Mapping[str, Ratio]) -> dict[str, float]:
    return {name: ratios[name].value for name in sorted(ratios)}


def _count(ratio: Ratio) -> float:
    """The credit earned, as an integer unless it is a mean over several samples."""
    return int(ratio.earned) if ratio.earned.is_integer() else ratio.earned
