"""Run one benchmark, or every run in engine.toml. Repeat a command to resume it.

Examples:
  engine run --n-concurrent 64
  engine run sweep.toml --dry-run
  engine run my_benchmark.py:Sums --model openai/gpt-6-sol
  engine run rewardbench-gen --model openai/gpt-6-sol --dataset pairs.jsonl --out runs/a
"""

import argparse
import inspect
import os
from pathlib import Path

from engine import plugins
from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.chat_benchmark import ChatBenchmark
from engine.cli import flags
from engine.cli.planned import plan_run
from engine.cli.sections import OWN, RESULTS, in_sections
from engine.cli.sweep import (
    Settings,
    Sweep,
    SweepSettings,
    plan_sweep,
    read_config,
    read_providers,
    read_settings,
    refuse_taken_names,
)
from engine.errors import InputError, unknown

_CONFIG = Path("engine.toml")
_FIRST = "the benchmark comes first: engine run BENCHMARK [options]"
_RESUMING = """\
Repeat a command to resume its run. Limits, rates and budgets may change then.
An option that would change the results needs another --out."""
_FOR_EVERY_RUN = (
    *("limit", "seed", "rpm", "tpm", "price", "batch"),
    *("shuffle", "precision", "against", "max_drop", "min_score"),
    *("timeout", "max_retries", "wait_for_server", "accept_refused", "allow_truncated"),
)


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    names = sorted(plugins.names("benchmarks"))
    target = parser.add_argument(
        "target",
        nargs="?",
        metavar="BENCHMARK|FILE",
        help=f"{', '.join(names)}; FILE.py:NAME; or a file of runs",
    )
    target.completer = lambda **_: names  # type: ignore[attr-defined]
    if words and (words[0] in names or plugins.is_file_reference(words[0])):
        target.help = argparse.SUPPRESS
        _add_benchmark(parser, words[0], plugins.load("benchmarks", words[0]))
    else:
        parser.usage = "%(prog)s [BENCHMARK|FILE] [options]"
        parser.epilog = "For a benchmark's own options: engine run BENCHMARK --help"
        _add_results(parser, "The folder that holds the runs' folders.")
        flags.add_flags(parser.add_argument_group("limits"), options.fields(SweepSettings).values())
        common = [options.fields(ChatBenchmark)[name] for name in _FOR_EVERY_RUN]
        flags.add_flags(parser.add_argument_group("for every run that has the option"), common)
        parser.set_defaults(benchmark=None, advice=f"if it is a benchmark's option, {_FIRST}")
        if words and not words[0].startswith("-") and not Path(words[0]).suffix:
            _refuse_unless_completing(words[0], names)


def main(arguments: argparse.Namespace) -> int:
    from engine.cli.session import run_sweep

    sweep = _one_run(arguments) if arguments.benchmark else _from_file(arguments)
    modes = {"as_json": arguments.json, "dry": arguments.dry_run, "fresh": arguments.fresh}
    return run_sweep(sweep, alone=bool(arguments.benchmark), **modes)


def _refuse_unless_completing(word: str, names: list[str]) -> None:
    if "_ARGCOMPLETE" not in os.environ:
        raise unknown("benchmark", word, names)


def _add_benchmark(parser: argparse.ArgumentParser, name: str, kind: type[Benchmark]) -> None:
    refuse_taken_names(kind)
    parser.prog += f" {name}".replace("%", "%%")
    parser.usage = "%(prog)s [options]"
    parser.description = inspect.getdoc(kind)
    parser.set_defaults(benchmark=kind)
    parser.epilog = _RESUMING
    fields = [field for each in (kind, Settings) for field in options.fields(each).values()]
    offered = [field for field in fields if field.name not in kind.command_line.without]
    for heading, listed in in_sections(kind, offered).items():
        group = parser if heading == OWN else parser.add_argument_group(heading)
        if heading == RESULTS:
            _add_results(group, "The run's folder (default: a new one for these options).")
        flags.add_flags(group, listed, kind.command_line.aliases)


def _add_results(group: flags.Group, about_out: str) -> None:
    add = group.add_argument
    add("-o", "--out", type=Path, metavar="DIR", help=about_out)
    add("--fresh", action="store_true", help="Begin a new run in a new folder, whatever is saved.")
    add("--json", action="store_true", help="Print JSON instead of a table.")
    add("--dry-run", action="store_true", help="Count the calls and price them; send nothing.")
    add("--config", type=Path, metavar="FILE", help="Read this file instead of ./engine.toml.")


def _one_run(arguments: argparse.Namespace) -> Sweep:
    given = flags.given(arguments)
    limits = {name: given.pop(name) for name in options.fields(Settings) if name in given}
    read_own = arguments.benchmark.command_line.read_config
    configured = read_own(arguments.config) if read_own and arguments.config else None
    benchmark = options.build(arguments.benchmark, {**(configured or {}), **given})
    named = arguments.config if configured is None else None
    config = named or _CONFIG
    if "max_cost" in given:
        limits["max_cost"] = None  # the flag replaces the file's
    try:
        tables = read_config(config) if named or config.exists() else {}
        providers = read_providers(tables)
        read_settings(tables, {})
    except InputError as error:
        raise _in_file(config, error) from None
    planned = plan_run(arguments.target, benchmark, arguments.out)
    return Sweep([planned], read_settings(tables, limits), providers)


def _from_file(arguments: argparse.Namespace) -> Sweep:
    if arguments.target in plugins.names("benchmarks") or plugins.is_file_reference(
        arguments.target or ""
    ):
        raise InputError(_FIRST)
    config = Path(arguments.target or arguments.config or _CONFIG)
    if config == _CONFIG and not config.exists():
        raise InputError("there is no engine.toml here: name a benchmark, or try `engine init`")
    tables = read_config(config)
    root = arguments.out.resolve() if arguments.out else None
    given = flags.given(arguments)
    if "against" in given:
        given["against"] = str(Path(given["against"]).expanduser().absolute())
    os.chdir(config.parent)  # paths in the file are relative to it
    try:
        return plan_sweep(tables, given, root, config.name)
    except InputError as error:
        raise _in_file(config, error) from None


def _in_file(config: Path, error: InputError) -> InputError:
    return error if str(error).startswith(str(config)) else InputError(f"{config}: {error}")
