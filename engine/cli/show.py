"""List a run's items, or print some in full, even while it is going.

Examples:
  engine show runs/a --failed --subset code
  engine show runs/a --id code/6
"""

import argparse
import textwrap
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import get_args

from engine.analysis.cells import WORDS, Cell
from engine.analysis.describe import Described, describe
from engine.analysis.items import (
    Kind,
    description_of,
    excerpt,
    kind_of,
    name_of,
    score_shown,
    spellings_of,
)
from engine.analysis.kept import ItemReader
from engine.api.descriptions import Text
from engine.api.records import Result, Status
from engine.cli import own_code
from engine.cli.terminal import plain, print_json, say
from engine.errors import InputError, unknown
from engine.storage.folder import SavedRun

_ALL = get_args(Status)
_EXCERPT = 70
_LONGEST_INLINE = 80


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="A run's folder.")
    add("--failed", action="store_true", help="Items that are wrong, scored under 1, or failed.")
    add("--status", action="extend", nargs="+", choices=get_args(Status), help="Only these.")
    add(
        "--unreadable", action="append_const", dest="status", const="unreadable", help="No verdict."
    )
    add("--subset", action="extend", nargs="+", metavar="NAME", help="Only these subsets.")
    add("--id", action="extend", nargs="+", help="Only these items, in full.")
    add("--limit", type=int, metavar="N", help="At most this many.")
    add("--json", action="store_true", help="Print each result as one line of JSON.")
    own_code.add_flag(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.limit is not None and arguments.limit < 1:
        raise InputError("--limit must be at least 1")
    count = 0
    with SavedRun(arguments.run) as run:
        chosen = _Filter(run, arguments)
        for text in _printed(run, islice(chosen, arguments.limit), arguments):
            count += 1
            if isinstance(text, str):
                print(plain(text))
            else:
                print_json(text, indent=0)
        if count != arguments.limit:
            chosen.check_names(has_shown=count > 0)
    say(f"{count:,} item(s).")
    return 0


class _Filter:
    """The results that the flags ask for. It notes which of the names in them it has met."""

    def __init__(self, run: SavedRun, arguments: argparse.Namespace) -> None:
        self._run, self._arguments = run, arguments
        self._kind = kind_of(run.manifest)
        self._ids = {name.replace(" #", "#"): name for name in arguments.id or ()}
        self._ids |= {name: name for name in arguments.id or ()}
        self._met_ids: set[str] = set()
        self._met_subsets: set[str] = set()

    def __iter__(self) -> Iterator[Result]:
        statuses = self._arguments.status
        for result in self._run.results:
            is_named, is_wanted = self._is_named(result), self._is_wanted(result)
            if is_named and is_wanted and result.status in (statuses or _ALL):
                yield result

    def check_names(self, *, has_shown: bool) -> None:
        problems = [
            unknown("subset", name, self._met_subsets)
            for name in self._arguments.subset or ()
            if name not in self._met_subsets
        ] + [
            InputError(f"{self._run.path} has no item {name!r}")
            for name in self._arguments.id or ()
            if name not in self._met_ids
        ]
        for problem in problems:
            if not has_shown:
                raise problem
            say(f"engine: {problem}")

    def _is_named(self, result: Result) -> bool:
        if not self._ids:
            return True
        typed = {self._ids[name] for name in spellings_of(result) if name in self._ids}
        self._met_ids |= typed
        return bool(typed)

    def _is_wanted(self, result: Result) -> bool:
        """With both flags, it must have failed in that subset, such as one of its instructions."""
        subsets, only_failed = self._arguments.subset, self._arguments.failed
        if not (subsets or only_failed):
            return True
        cell = Cell.of(self._kind, result, description_of(self._kind, result))
        self._met_subsets.update(own := dict(cell.subsets))
        parts = [cell.within(name) for name in subsets if name in own] if subsets else [cell]
        return any(part.has_failed or not only_failed for part in parts)


def _printed(
    run: SavedRun, results: Iterable[Result], arguments: argparse.Namespace
) -> Iterator[str | Result]:
    kind = kind_of(run.manifest)
    if arguments.json or not arguments.id:
        yield from results if arguments.json else (_line(kind, result) for result in results)
        return
    with ItemReader(run, listed := list(results)) as kept:
        for result in listed:
            yield "\n".join(_in_full(describe(kind, result, kept.get(result))))


def _line(kind: Kind, result: Result) -> str:
    said = description_of(kind, result)
    score = "-" if (number := score_shown(result, said)) is None else f"{number:.2f}"
    words = ": ".join(filter(None, (said.outcome, excerpt(result, said, _EXCERPT))))
    return f"{name_of(result):<28} {result.status:<10} {score:>4}  {words}".rstrip()


def _in_full(item: Described) -> Iterator[str]:
    score = None if item.score is None else f"{item.score:.2f}"
    facts = {
        "subset": item.subset,
        "score": score,
        "verdict": item.verdict,
        "why": item.explanation,
    }
    words = WORDS[item.said.outcome] if item.said.words == item.verdict else item.said.words
    yield f"== {item.name}: {words}"
    yield from _part(None, [Text(name, text) for name, text in facts.items() if text])
    yield from _part("Input", [Text("not shown", item.missing)] if item.missing else item.inputs)
    yield from _part("Findings", item.findings)
    earlier: list[list[Text]] = []
    for number, call in enumerate(item.exchanges, 1):
        prompt = [Text(f"sent ({text.label})", text.text) for text in call.prompt]
        if prompt and call.prompt in earlier:
            prompt = [Text("sent", f"the same as in call {earlier.index(call.prompt) + 1}")]
        earlier.append(call.prompt)
        title = f"Call {number} of {len(item.exchanges)}: {call.model}"
        yield from _part(title, [*call.notes, *prompt, *call.reply])


def _part(title: str | None, texts: list[Text]) -> Iterator[str]:
    if title and texts:
        yield f"-- {title}"
    for each in texts:
        if len(each.text) <= _LONGEST_INLINE and "\n" not in each.text:
            yield f"{each.label}: {each.text}"
        else:
            yield f"{each.label}:\n" + textwrap.indent(each.text.replace("\r\n", "\n"), "    ")
    if texts:
        yield ""
