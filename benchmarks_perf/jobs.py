"""The jobs that ask a model: each one's options and rows, for about 2 KB in each request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]

_ALL = ("command", "run", "stream", "scorer", "reward", "server")
_CRITERIA = ("It is correct.", "It is complete.", "It is polite.", "It is brief.")
_RUBRIC = "How good is the response?\n\n{{ prompt }}\n\n{{ response }}"


def short(response: str) -> bool:
    return len(response) < 1000


def _question(pair: Row, **more: object) -> Row:
    prompt = f"{pair['prompt']} {pair['chosen']} {pair['rejected']}"
    return {"id": pair["id"], "subset": pair["subset"], "prompt": prompt, **more}


def _answered(pair: Row, **more: object) -> Row:
    prompt = f"{pair['prompt']} {pair['rejected']}"
    return {**_question(pair), "prompt": prompt, "response": pair["chosen"], **more}


def _best_of_four(pair: Row) -> Row:
    others = [pair["rejected"][start : start + 200] for start in (0, 100, 200)]
    return {**pair, "chosen": [pair["chosen"]], "rejected": others}


def _instructed(pair: Row) -> Row:
    instructions = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    return {"key": pair["id"], "prompt": _question(pair)["prompt"], **instructions}


@dataclass(frozen=True)
class Job:
    benchmark: str
    row: Callable[[Row], Row] = dict
    options: Row = field(default_factory=dict)
    ending: str = "[[A]]"
    """What the server's replies end in."""
    calls_per_row: int = 1
    interfaces: tuple[str, ...] = _ALL[:4]
    """A reward grades a given response, and a scorer takes items that need only their row."""


JOBS = {
    "sweep": Job("rewardbench-gen"),
    "budget": Job("rewardbench-gen", options={"price": "0.1,0.4", "max_cost": 1000}),
    "shuffle": Job("rewardbench-gen", options={"shuffle": True}, interfaces=_ALL[:3]),
    "gate": Job("rewardbench-gen", options={"precision": 0.0001}, interfaces=_ALL[:2]),
    "best-of-4": Job("rewardbench2-gen", _best_of_four),
    "scale": Job("judge", _answered, {"template": _RUBRIC, "scale": [1, 10]}, "Rating: 7", 1, _ALL),
    "checklist": Job(
        "judge",
        lambda pair: _answered(pair, rubrics=list(_CRITERIA)),
        {"checklist": "rubrics"},
        "Verdict: yes",
        len(_CRITERIA),
        _ALL,
    ),
    "arena": Job("arena", calls_per_row=2, interfaces=_ALL[:3]),
    "generate": Job("generate", _question),
    "ifeval": Job("ifeval", _instructed),
    "math": Job("math", lambda pair: _question(pair, answer="42"), ending="So it is \\boxed{42}."),
    "multiple-choice": Job(
        "multiple-choice",
        lambda pair: _question(pair, options=["one", "two", "three", "four"], answer="B"),
        ending="Answer: B",
    ),
    "check": Job("check", _question, {"function": f"{__file__}:short"}),
}
