"""Reads each model's answers, and joins them by prompt. Only the prompts are held in memory."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from itertools import combinations
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from msgspec import Struct

from checkers.conversations.columns import PROMPT_COLUMNS
from checkers.conversations.messages import as_text
from checkers.responses.join import Join
from checkers.responses.layouts import Response, Saved, read_saved
from checkers.responses.prompts import (
    ID_COLUMNS,
    TURN_COLUMNS,
    name_in,
    questions_of,
    script_of,
    system_of,
    text_in,
    wording_of,
)
from engine.api.models import Message
from engine.datasets.rows import Data, Dataset, Row
from engine.datasets.sources import is_run_folder
from engine.digests import digest
from engine.errors import InputError

File = str | PathLike[str]

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_COLUMNS = (*PROMPT_COLUMNS, *ID_COLUMNS, *TURN_COLUMNS, "subset", "category", "group")


def by_name(answers: File | Sequence[File] | Mapping[str, File]) -> dict[str, File]:
    """Each model's answers, under the name that is given with them or else their file's stem."""
    answers = [answers] if isinstance(answers, str | PathLike) else answers
    listed = list(answers.values() if isinstance(answers, Mapping) else answers)
    if not all(isinstance(each, str | PathLike) for each in listed):
        raise InputError("`answers` takes files or runs' folders; save rows as JSONL first")
    if isinstance(answers, Mapping):
        return dict(answers)
    entries = list(map(_entry, listed))
    stems = Counter(name for name, _ in entries)
    named: dict[str, File] = {}
    for stem, path in entries:
        name = stem if stems[stem] == 1 else Path(path).resolve().parent.name
        if name in named:
            raise InputError(
                f"{named[name]} and {path} would have the same name; write each as NAME=FILE"
            )
        named[name] = path
    return named


def _entry(written: File) -> tuple[str, str]:
    text = fspath(written)
    name, equals, file = text.partition("=")
    if equals and name and "/" not in name and not Path(text).exists():
        return name, file
    path = Path(text).expanduser()
    if path.is_dir():
        return path.resolve().name, text
    stem = Path(path.stem).stem if path.suffix in _COMPRESSED else path.stem
    # AlpacaEval and our runs give the file the same name in every model's folder.
    is_of_run = stem == "results" and is_run_folder(path.parent)
    return path.resolve().parent.name if is_of_run or stem == "model_outputs" else stem, text


class Prompt(Struct):
    id: str
    turns: list[Message]
    """Without system text."""
    group: str
    category: str | None = None
    system: str | None = None
    """That of the file of prompts, which stands for both sides."""
    systems: dict[str, str | None] = {}
    """The system text under which each model answered."""
    key: str = ""
    """What it is known by, if `id` is only its row's number."""
    row: Row[Any] | None = None
    """Its row in the file of prompts, for the run to keep."""
    later: Sequence[str] = ()
    """The questions of its later turns."""

    def shown_for(self, a: str, b: str) -> tuple[list[Message], dict[str, Any]]:
        """What the judge is shown for two models, and the metadata of their pair."""
        metadata: dict[str, Any] = {"category": self.category} if self.category else {}
        system = self.system or self.systems.get(a)
        if not self.system and system != self.systems.get(b):
            return self.turns, metadata | {"other_systems": True}
        return [Message("system", system), *self.turns] if system else self.turns, metadata


class Answers:
    """Each model's answers to the prompts. Call `read_prompts` or `find_prompts` first."""

    def __init__(self, files: Mapping[str, File], *, has_prompts: bool) -> None:
        self.prompts: list[Prompt] = []
        self._files = files
        self._join = Join(any_system=not has_prompts)
        self._systems: defaultdict[str, dict[str, str | None]] = defaultdict(dict)

    async def read_prompts(self, data: Data, dataset: Dataset, split: str | None) -> None:
        """Read a file of prompts. Only these are then played, in their order and by their ids."""
        async for row in data.rows(dataset, dict[str, Any], split=split, columns=_COLUMNS):
            turns, later, _ = questions_of(row, fields := row.value)
            name, wording = name_in(row, fields), _wording(script_of(turns, later), row.origin)
            prompt = Prompt(
                row.name(name),
                _without_system(turns),
                text_in(fields, "group") or wording,
                text_in(fields, "subset") or text_in(fields, "category"),
                _system(turns),
                self._systems[wording],
                "" if name else wording,
                row,
                later,
            )
            self._add(prompt, turns, [name] if name else [], row.origin)

    async def find_prompts(self, data: Data) -> None:
        """Take the prompts from the answers.

        Models may have answered under different system texts. Those texts make different prompts
        if one file has several for the same words, or the files give them different ids.
        """
        found: defaultdict[str, dict[str, _Found]] = defaultdict(dict)
        for model, file in self._files.items():
            async for row in read_saved(data.aside(), file):
                if turns := row.value.prompt:
                    variants = found[_wording(row.value.script, row.origin)]
                    first = _Found(turns, row.value.later, row.origin)
                    variant = variants.setdefault(system_of(turns), first)
                    variant.names.update(filter(None, [row.value.name]))
                    variant.models.add(model)
        for wording, variants in found.items():
            self._add_variants(wording, list(variants.values()))

    async def read(self, data: Data) -> None:
        for model, file in self._files.items():
            await self._join.add_responses(self._of_one_model(data, model, file), model)
            if not self._join.joined[model]:
                raise InputError(
                    f"{file}: answers none of the prompts. A row needs its prompt's text, or an id "
                    "that the prompts have too; give a file of those as --dataset"
                )
        data.skipped.update(self._join.unjoined)

    def of(self, model: str, number: int) -> list[Response]:
        return self._join.responses(number, model)

    def close(self) -> None:
        self._join.close()

    def _add_variants(self, wording: str, variants: list["_Found"]) -> None:
        names = [each.names for each in variants if each.names]
        is_one = all(a.models.isdisjoint(b.models) for a, b in combinations(variants, 2)) and (
            not names or bool(set.intersection(*names))
        )
        for each in variants[:1] if is_one else variants:
            prompt = Prompt(wording, _without_system(each.turns), wording, later=each.later)
            if is_one:
                prompt.systems = self._systems[wording]
            else:
                prompt.id += f"-{digest(system_of(each.turns))[:6]}"
                prompt.system = _system(each.turns)
            self._add(
                prompt, each.turns, set().union(*names) if is_one else each.names, each.origin
            )

    def _add(
        self, prompt: Prompt, turns: Sequence[Message], names: Collection[str], origin: str
    ) -> None:
        self._join.add_prompt(len(self.prompts), script_of(turns, prompt.later), names, origin)
        self.prompts.append(prompt)

    async def _of_one_model(self, data: Data, model: str, file: File) -> AsyncIterator[Row[Saved]]:
        """Refuses a file in which two models answer one prompt. A router's names may vary."""
        writers: dict[str | None, str | None] = {}
        async for row in read_saved(data, file):
            saved = row.value
            if not (saved.prompt or self.prompts):
                raise row.error(
                    "has no prompt; give the file of prompts, with their ids, as --dataset"
                )
            about = _wording(saved.script, row.origin) if saved.prompt else saved.name
            first = writers[about] = writers.get(about) or saved.model
            if saved.model and saved.model != first:
                raise row.error(f"answers of {first} and {saved.model} must be in a file each")
            if saved.prompt and about:
                self._systems[about][model] = _system(saved.prompt)
            yield row
        if not writers:
            raise InputError(f"{file}: has no answers")


class _Found(Struct):
    """A prompt with one system text, and the ids and the models that the files have for it."""

    turns: list[Message]
    later: Sequence[str]
    origin: str
    names: set[str] = set()
    models: set[str] = set()


def _wording(turns: Sequence[Message], origin: str) -> str:
    return digest(wording_of(turns), origin)[:12]


def _without_system(turns: Sequence[Message]) -> list[Message]:
    """The turns without system text or outer white space, which differ between files."""
    spoken = (turn for turn in turns if turn.role != "system")
    return [Message(turn.role, wording_of([turn])) for turn in spoken]


def _system(turns: Sequence[Message]) -> str | None:
    return as_text([turn for turn in turns if turn.role == "system"], speakers=False) or None
