"""Awkward rows, for tests that take the same ones through each way of running."""

import json

import msgspec

from tests.support.provider import user_text

_TURNS = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Name a prime."},
]
_RESPONSES = [
    "Seven.",
    "<think>Nine, or ten?</think>Eleven.",
    [{"role": "assistant", "content": "2, 3"}],
]

ROWS = {
    "judge": [{"prompt": p, "response": r} for p in ("Name a prime.", _TURNS) for r in _RESPONSES],
    "rewardbench-gen": [
        {"prompt": f"Question {n}", "chosen": f"Right {n}", "rejected": f"Wrong {n}"}
        for n in range(12)
    ],
    "ifeval": [
        {"prompt": "Name a prime.", "instruction_id_list": ["punctuation:no_comma"], "response": r}
        for r in _RESPONSES
    ],
}


def options(name, provider):
    judge = {"model": "openai/m", "base_url": provider.url}
    rubric = {"template": "{{ prompt }} | {{ response }}", "scale": (0, 1000)}
    return {"judge": judge | rubric, "rewardbench-gen": judge, "ifeval": {}}[name]


def respond(body):
    """A rating that any change to the prompt would move, or else always the first answer."""
    text = user_text(body)
    return f"Rating: {len(text)}" if " | " in text else "[[A]]"


def sent(provider):
    """The requests since the last call."""
    bodies = [{k: v for k, v in b.items() if not k.startswith("stream")} for b in provider.bodies]
    provider.bodies.clear()
    return sorted(map(json.dumps, bodies))


def outcomes(results):
    """In the order of the rows, whose ids end in their numbers."""
    plain = sorted(msgspec.to_builtins(results), key=lambda r: int(r["id"].rpartition("/")[2]))
    return [(r["status"], r["score"], json.dumps(r["detail"], sort_keys=True)) for r in plain]


def flags(name, provider):
    words = []
    for option, value in options(name, provider).items():
        words += [f"--{option}", *map(str, value if isinstance(value, tuple) else [value])]
    return words
