"""What programs and scripts may rely on: every flag, and each name that a page shows.

Set ENGINE_UPDATE_DOCS=1 to rewrite public_names.json. What goes from it needs a changelog entry.
"""

import inspect
import json
import os
import re
from importlib import import_module
from pathlib import Path
from types import FunctionType

import engine
from engine import plugins
from engine.api.records import Counts
from engine.api.sandbox import Container, Ran, Sandbox
from engine.cli.main import build_parser
from engine.datasets.rows import Row
from engine.scheduling.gpus import GpuShare
from tests.support import ROOT

PACKAGES = ["engine", "checkers", "checkers.ifeval", "checkers.rewardbench", "adapters.hf"]
# Users are handed these, and so never import or make one.
HANDED_OVER = [Row, Container, Ran, Sandbox, Counts, GpuShare]
NEVER_MADE = (
    Exception,
    engine.Ports,
    engine.Data,
    engine.Result,
    engine.Summary,
    engine.ModelSpec,
    engine.Run,
    engine.Scorer,
    engine.Progress,
    engine.FinishedRun,
)


def arguments_of(function):
    """Names in order, with `*` before those that are only keywords, and plain defaults."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = parameter.default
        is_plain = isinstance(default, str | int | float | None)
        suffix = "" if default is parameter.empty else f"={default!r}" if is_plain else "=…"
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        words += [stars + name + suffix] * (name != "self")
    return " ".join(words)


def members_of(kind):
    """Its own methods and properties. Those of a public base are listed there."""
    fields = {*getattr(kind, "__struct_fields__", ()), *getattr(kind, "__dataclass_fields__", ())}
    return {
        name: arguments_of(getattr(kind, name))
        if isinstance(value, FunctionType | classmethod)
        else ""
        for name, value in vars(kind).items()
        if not (name.startswith("_") or name in fields)
    }


def described(name, value):
    if not inspect.isclass(value):
        return {name: arguments_of(value) if callable(value) else ""}
    if value in HANDED_OVER or issubclass(value, NEVER_MADE) or getattr(value, "_is_protocol", 0):
        own = " ".join(sorted(f for f in getattr(value, "__struct_fields__", ()) if f[0] != "_"))
    else:
        own = arguments_of(value)
    members = (
        {}
        if issubclass(value, engine.Benchmark) and name.startswith("checkers")
        else members_of(value)
    )
    return {name: own, **{f"{name}.{member}": words for member, words in members.items()}}


def flags_of(*words):
    command = build_parser(list(words))._subparsers._group_actions[0].choices[words[0]]
    return " ".join(sorted({flag.replace("_", "-") for flag in command._option_string_actions}))


def names_shown():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    code = [each for page in pages for each in re.findall(r"`+([^`]+)`+", page.read_text())]
    code += [example.read_text() for example in ROOT.glob("examples/**/*.py")]
    return set(re.findall(r"\w+", " ".join(code)))


def is_shown(name, shown):
    """The benchmarks stay too, with the names of the tools that they replace."""
    is_class_handed_over = name.endswith(")")
    return name.rpartition(".")[2] in shown or name.startswith("checkers") or is_class_handed_over


def surface():
    found = {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            found |= described(f"{package.__name__}.{name}", getattr(package, name))
    for kind in HANDED_OVER:
        found |= described(f"({kind.__name__})", kind)
    shown = names_shown()
    found = {name: value for name, value in found.items() if is_shown(name, shown)}
    for command in plugins.names("commands"):
        found[f"$ engine {command}"] = flags_of(command)
    for benchmark in plugins.names("benchmarks"):
        found[f"$ engine run {benchmark}"] = flags_of("run", benchmark)
    return dict(sorted(found.items()))


def test_the_public_names_are_exactly_these():
    pinned = Path(__file__).with_name("public_names.json")
    if os.environ.get("ENGINE_UPDATE_DOCS"):
        pinned.write_text(json.dumps(surface(), indent=2, ensure_ascii=False) + "\n", "utf-8")
    assert surface() == json.loads(pinned.read_bytes())
