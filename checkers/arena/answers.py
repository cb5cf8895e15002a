"""Reads each model's answers, and joins them by prompt. Only the prompts are held in memory."""

from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from checkers.judging.answering import ID_COLUMNS, name_of, question_of, text_in, wording_of
from checkers.judging.conversations import PROMPT_COLUMNS
from checkers.judging.messages import as_text
from checkers.judging.responses import AnswerFinder, Response, ResponseIndex, read_responses
from engine.api.models import Message
from engine.datasets.rows import Data, Dataset, Row
from engine.datasets.sources import is_run_folder
from engine.digests import digest
from engine.errors import InputError

File = str | PathLike[str]

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_COLUMNS = (*PROMPT_COLUMNS, *ID_COLUMNS, "subset", "category", "group")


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
    systems: dict[str, str] = {}
    """The system text under which each model answered."""
    row: Row[Any] | None = None
    """Its row in the file of prompts, for the run to keep."""

    def shown_for(self, a: str, b: str) -> tuple[list[Message], dict[str, Any]]:
        """What the judge is shown for two models, and the metadata of their pair."""
        metadata: dict[str, Any] = {"category": self.category} if self.category else {}
        system = self.system or self.systems.get(a)
        if not self.system and system != self.systems.get(b):
            return self.turns, metadata | {"other_systems": True}
        return [Message("system", system), *self.turns] if system else self.turns, metadata


class Answers:
    """Each model's answers, joined by the prompt's wording or, in a file without prompts, by id."""

    def __init__(self, find_answer: AnswerFinder) -> None:
        self._find_answer = find_answer
        self.prompts: dict[str, Prompt] = {}
        self._index = ResponseIndex()
        self._ids: dict[str, str | None] = {}
        """The prompt that each id stands for, or `None` if files disagree."""
        self._is_fixed = False

    async def read_prompts(self, data: Data, dataset: Dataset, split: str | None) -> None:
        """Read a file of prompts. Only these are then played, in their order and by their ids."""
        seen = Counter[str]()
        async for row in data._rows(dataset, dict[str, Any], split=split, columns=_COLUMNS):
            turns, fields = question_of(row, row.value)[0], row.value
            key, name = _key(turns, seen, row.origin), name_of(row, fields)
            self._ids[name] = key
            self.prompts[key] = Prompt(
                name,
                _without_system(turns),
                text_in(fields, "group") or _wording(key),
                text_in(fields, "subset") or text_in(fields, "category"),
                _system(turns),
                row=replace(row, value=None),
            )
        self._is_fixed = True

    async def read(self, data: Data, files: Mapping[str, File]) -> None:
        await self._index.fill(self._rows(data, files))

    def of(self, model: str, key: str) -> list[str | None]:
        """The model's samples for a prompt, with any reasoning set aside."""
        saved = self._index.find(f"{model}\n{key}", "", model)
        asked, texts = self.prompts[key].turns[-1].content, saved.texts if saved else []
        return [text and self._find_answer(text, asked) for text in texts]

    def close(self) -> None:
        self._index.close()

    async def _rows(self, data: Data, files: Mapping[str, File]) -> AsyncIterator[Row[Response]]:
        """Every file's answers, keyed by model and prompt.

        Files with prompts are read first, as they say what the other files' ids stand for.
        """
        waiting = [(model, file, False) for model, file in files.items()]
        for model, file, has_waited in waiting:
            seen, writers = Counter[str](), dict[str, str]()
            async for row in read_responses(data, file, prefer_list=True):
                if not (seen or row.value.prompt or has_waited):
                    waiting.append((model, file, True))
                    break
                if key := self._key_of(model, row, seen, data):
                    _check_one_model(row, key, writers)
                    yield _keyed(row, model, key)
            else:
                if not seen:
                    raise InputError(f"{file}: has no answers")

    def _key_of(self, model: str, row: Row[Response], seen: Counter[str], data: Data) -> str | None:
        name, turns = row.value.key or row.value.id, row.value.prompt
        key = self._key_by_id(row, name, seen) if turns is None else _key(turns, seen, row.origin)
        if turns and key and not self._is_fixed:
            self.prompts.setdefault(key, Prompt(key, _without_system(turns), _wording(key)))
            if name:
                self._ids[name] = key if self._ids.get(name, key) == key else None
        if key is None or key not in self.prompts:
            data.skip(f"answers of {model} to no known prompt")
            return None
        if turns and (system := _system(turns)):
            self.prompts[key].systems[model] = system
        return key

    def _key_by_id(self, row: Row[Response], name: str | None, seen: Counter[str]) -> str | None:
        if not self._ids or self._ids.get(name or "", "") is None:
            raise row.error("has no prompt; give the file of prompts, with their ids, as --dataset")
        seen[mark := f"id {name}"] += bool(row.value.texts)  # a failed request may be retried
        if seen[mark] > 1:
            raise row.error(f"is a second answer to {name!r}; put samples in a list, `responses`")
        return self._ids.get(name or "")


def _key(turns: Sequence[Message], seen: Counter[str], origin: str) -> str:
    """A digest of the prompt, with a number added if the file has had this prompt before."""
    key = digest(wording_of(turns), origin)[:12]
    seen[key] += 1
    return key if seen[key] == 1 else f"{key}-{seen[key]}"


def _wording(key: str) -> str:
    """The part of a key that the repeats of a prompt share."""
    return key.partition("-")[0]


def _without_system(turns: Sequence[Message]) -> list[Message]:
    """The turns without system text or outer white space, which differ between files."""
    spoken = (turn for turn in turns if turn.role != "system")
    return [Message(turn.role, wording_of([turn])) for turn in spoken]


def _system(turns: Sequence[Message]) -> str | None:
    return as_text([turn for turn in turns if turn.role == "system"], speakers=False) or None


def _keyed(row: Row[Response], model: str, key: str) -> Row[Response]:
    return Row(Response(row.value.texts, key=f"{model}\n{key}"), row.number, row.origin)


def _check_one_model(row: Row[Response], key: str, writers: dict[str, str]) -> None:
    """Refuse a file in which two models answer one prompt. A router's names may vary."""
    if (name := row.value.model) and name != (first := writers.setdefault(_wording(key), name)):
        raise row.error(f"answers of {first} and {name} must be in a file each")
