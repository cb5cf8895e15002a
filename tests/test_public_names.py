"""What programs and scripts may rely on. Add to public_names.json freely; never take from it."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import engine
from engine import plugins
from engine.cli.main import build_parser

PACKAGES = ["engine", "checkers", "checkers.ifeval", "checkers.rewardbench", "adapters.hf"]


def arguments_of(value):
    if inspect.isclass(value) and issubclass(value, Exception | engine.Ports):  # users make none
        return []
    try:
        return list(inspect.signature(value).parameters) if callable(value) else []
    except ValueError:
        return []


def flags_of(*words):
    command = build_parser(list(words))._subparsers._group_actions[0].choices[words[0]]
    return sorted({flag.replace("_", "-") for flag in command._option_string_actions})


def surface():
    found = {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            found[f"{package.__name__}.{name}"] = arguments_of(getattr(package, name))
    for method in ("run", "stream"):
        found[f"engine.Engine.{method}"] = arguments_of(getattr(engine.Engine, method))
    for command in plugins.names("commands"):
        found[f"$ engine {command}"] = flags_of(command)
    for benchmark in plugins.names("benchmarks"):
        found[f"$ engine run {benchmark}"] = flags_of("run", benchmark)
    return {name: " ".join(parts) for name, parts in sorted(found.items())}


def test_the_public_names_are_exactly_these():
    assert surface() == json.loads(Path(__file__).with_name("public_names.json").read_text())
