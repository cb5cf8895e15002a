"""The one rule by which saved responses are joined to prompts.

A response that holds its prompt belongs to the prompt with the same words. Where several have
those, its id decides, and then its system text and documents. A response that holds no prompt
belongs to the one with its id. A row's number is no id, and its place in a file means nothing.
"""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from checkers.responses.layouts import Response, Saved
from checkers.responses.prompts import system_of, wording_of
from engine.api import reasoning
from engine.api.models import Message
from engine.datasets.rows import Row
from engine.digests import digest
from engine.storage.log import filling, scratch_database

_TABLES = """
    CREATE TABLE prompt (number INTEGER PRIMARY KEY, wording, system, twin, origin, follows);
    CREATE INDEX by_words ON prompt (wording, system);
    CREATE TABLE name (name, number, PRIMARY KEY (name, number)) WITHOUT ROWID;
    CREATE TABLE response (source, number, is_shared, attempt, responses, origin);
    CREATE INDEX by_prompt ON response (source, number);
"""
_Answered = tuple[int, list[Response]]
"""A row of responses: its attempt, and its samples."""
_decode = msgspec.msgpack.Decoder(list[Response]).decode


class _Prompt(NamedTuple):
    number: int
    wording: str
    system: str
    twin: int
    """How many earlier prompts are the same in every word."""
    origin: str
    follows: bool
    """Its last question follows an answer, and so is no first turn."""


class Join:
    """Add all the prompts, and then the responses. Its memory does not grow with either."""

    def __init__(self, *, any_system: bool = False) -> None:
        """With `any_system`, a prompt's system text only tells it from others with its words."""
        self.joined = Counter[str]()
        self.unjoined = Counter[str]()
        """How many rows of responses were left out, for each reason."""
        self._any_system = any_system
        self._has_twins = False
        self._begin_inside_reasoning = Counter[str]()
        """For each source, how many more of its responses have only a closing marker than not."""
        self._db = scratch_database(_TABLES)

    def add_prompt(
        self, number: int, turns: Sequence[Message], names: Collection[str], origin: str
    ) -> None:
        words = digest(wording_of(turns), origin), system_of(turns)
        twins = self._where("wording = ? AND system = ? ORDER BY number DESC LIMIT 1", *words)
        self._has_twins |= bool(twins)
        follows = any(turn.role == "assistant" for turn in turns[-2:])
        with filling():
            line = (number, *words, twins[0].twin + 1 if twins else 0, origin, follows)
            self._db.execute("INSERT INTO prompt VALUES (?, ?, ?, ?, ?, ?)", line)
            self._db.executemany("INSERT INTO name VALUES (?, ?)", [(n, number) for n in names])

    async def add_responses(self, rows: AsyncIterator[Row[Saved]], source: str = "") -> None:
        async for row in rows:
            if isinstance(found := self._prompt_of(row), str):
                self.unjoined[found.format(f" of {source}" if source else "")] += 1
                continue
            try:
                packed = msgspec.msgpack.encode(row.value.responses)
            except UnicodeError:
                raise row.error("holds half of a character (a lone surrogate)") from None
            self.joined[source] += 1
            for text in filter(None, (each.text for each in row.value.responses)):
                parts = reasoning.split(text)
                self._begin_inside_reasoning[source] += (
                    1 if parts.closed and not parts.opened else -1
                )
            with filling():
                line = (source, *found, row.value.attempt, packed, row.origin)
                self._db.execute("INSERT INTO response VALUES (?, ?, ?, ?, ?, ?)", line)

    def responses(self, number: int, source: str = "") -> list[Response]:
        """A prompt's samples, in an order that does not depend on that of the file's rows."""
        rows = self._with_share(source, number) if self._has_twins else self._rows(source, number)
        # A request that failed may have been sent again. A run's folder has one row for each.
        answered = [row for row in rows if row[0] or any(r.problem != "failed" for r in row[1])]
        found = [response for _, responses in answered or rows[:1] for response in responses]
        return (
            list(map(_cut_unless_closed, found))
            if self._begin_inside_reasoning[source] > 0
            else found
        )

    def close(self) -> None:
        self._db.close()

    def _with_share(self, source: str, number: int) -> list[_Answered]:
        """Its own rows, and its part of those that could answer any of its twins."""
        (prompt,) = self._where("number = ?", number)
        rows = self._rows(source, number, "AND NOT is_shared")
        twins = self._where("wording = ? AND system = ? AND twin = 0", *prompt[1:3])
        if shared := self._rows(source, twins[0].number, "AND is_shared"):
            query = "SELECT count(*) FROM prompt WHERE wording = ? AND system = ?"
            (count,) = self._db.execute(query, prompt[1:3]).fetchone()
            rows += shared[prompt.twin :: count] or (
                [] if rows else [shared[prompt.twin % len(shared)]]
            )
        return rows

    def _rows(self, source: str, number: int, condition: str = "") -> list[_Answered]:
        query = "SELECT attempt, responses FROM response WHERE source = ? AND number = ?"
        found = self._db.execute(f"{query} {condition}", (source, number)).fetchall()
        found.sort(key=lambda line: (line[0], xxh3_64_intdigest(line[1])))
        return [(attempt, _decode(packed)) for attempt, packed in found]

    def _prompt_of(self, row: Row[Saved]) -> tuple[int, bool] | str:
        """The prompt's number, and whether its twins have a share. Or else, why there is none."""
        saved = row.value
        named = self._where("number IN (SELECT number FROM name WHERE name = ?)", saved.name)
        if saved.prompt is None:
            if len(named) > 1:
                raise _ambiguous(
                    row, named, "give the file of prompts, with their ids, as --dataset"
                )
            if named and named[0].follows and any(each.later for each in saved.responses):
                raise row.error(
                    f"answers several turns, and {named[0].origin} asks only a later one; "
                    "give the questions as a list in `turns`"
                )
            return (named[0].number, False) if named else "responses{} whose id no prompt has"
        system = system_of(saved.prompt)
        bare = [[Message("user", saved.bare_prompt)]] if saved.bare_prompt else []
        first_turn = [saved.prompt] if saved.later else []
        for turns in (saved.script, *first_turn, *bare):
            wording = digest(wording_of(turns), row.origin)
            own = [p for p in named if p.wording == wording and _is_within(p.system, system)]
            if len(own) == 1:
                return own[0].number, False
            alike = self._where("wording = ? AND system = ? AND twin = 0", wording, system)
            if not alike:
                alike = self._where("wording = ? AND twin = 0", wording)
                is_only = self._any_system and len(alike) == 1
                alike = [p for p in alike if is_only or _is_within(p.system, system)]
            if len(alike) > 1:
                raise _ambiguous(row, alike, "give it the id, or the system text, of its own")
            if alike:
                return alike[0].number, True
        if named:
            return "responses{} that have a prompt's id, but answer other words"
        return "responses{} that match no prompt"

    def _where(self, condition: str, *values: object) -> list[_Prompt]:
        lines = self._db.execute(f"SELECT * FROM prompt WHERE {condition}", values)
        return [_Prompt(*line) for line in lines]


def _cut_unless_closed(response: Response) -> Response:
    """A chat template opened the reasoning, so a response without its end never answered."""
    is_cut = response.text and not reasoning.split(response.text).closed
    later = tuple(map(_cut_unless_closed, response.later))
    return replace(response, finish="length" if is_cut else response.finish, later=later)


def _is_within(system: str, of_response: str) -> bool:
    """A file may leave the system text out, or add that of the model which answered."""
    return not of_response or system in of_response


def _ambiguous(row: Row[Saved], prompts: Sequence[_Prompt], advice: str) -> Exception:
    return row.error(f"could answer {prompts[0].origin} or {prompts[1].origin}; {advice}")
