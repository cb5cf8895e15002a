"""Reads a row of preference data, in any of the common layouts, as pairs of answers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from checkers.conversations.columns import (
    PROMPT_COLUMNS,
    column_of,
    earlier_turns,
    has_content,
    no_prompt,
    question_in,
    unread_columns,
    with_instructions,
)
from checkers.conversations.messages import as_text, is_given, is_said, transcript_turns
from checkers.judging.candidates import Candidates
from engine.api.models import Message
from engine.datasets.rows import as_whole, fields_present, is_null
from engine.errors import InputError
from engine.text import shared_opening

Fields = Mapping[str, Any]
Turns = list[Message]

PLAIN = "`prompt`, `chosen` and `rejected`"
LISTS = "lists of chosen and rejected answers"
_RANKED = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
_UNRANKED = tuple(
    (f"{stem}{joint}{first}", f"{stem}{joint}{second}")
    for stem in ("response", "answer", "output", "completion", "conversation")
    for joint, first, second in (
        ("_", *"ab"),
        ("_", *"AB"),
        ("_", *"01"),
        ("_", *"12"),
        ("", *"12"),
    )
)
_WINNERS = ("winner", "label", "preference", "preferred", "better_response_id")
_TICKED = ("winner_model_a", "winner_model_b", "winner_tie")
MEDIA = ("images", "image", "videos", "audios")
_NAMES = ("id", "subset", "__split__")
COLUMNS = (
    *(name for pair in (*_RANKED, *_UNRANKED) for name in pair),
    *_WINNERS,
    *_TICKED,
    *MEDIA,
    *PROMPT_COLUMNS,
    "model_a",
    "model_b",
    "id",
    "subset",
)
_MORE_THAN_A_PROMPT = frozenset((*PROMPT_COLUMNS, *MEDIA)) - {"prompt"}
_CHAT_MARKUP = r"(?i)<[|｜]|_of_turn>|\[/?INST\]|\b(?:user|human|assistant|instruction|response):"
_TIES = ("tie", "draw", "equal", "both", "neither", "a=b", "b=a", "tie(bothbad)", "bothbad")
_SPELLINGS = (
    ("a", "a>b", "a>>b", "b<a", "modela", "responsea", "answera", "assistanta", "first", "left"),
    ("b", "b>a", "b>>a", "a<b", "modelb", "responseb", "answerb", "assistantb", "second", "right"),
)


class Preference(Struct):
    """A row's answers. Each is a whole conversation, from the system text to its last turn."""

    layout: str
    chosen: list[Turns]
    rejected: list[Turns]
    why_skipped: str = "a tie"
    """If it has neither."""


def plain_pair(fields: Fields) -> Candidates | None:
    """A shortcut for the commonest row, three texts, which a sweep reads by the million."""
    prompt, chosen, rejected = fields.get("prompt"), fields.get("chosen"), fields.get("rejected")
    if type(prompt) is type(chosen) is type(rejected) is str:
        is_all = _MORE_THAN_A_PROMPT.isdisjoint(fields)
        return Candidates([Message("user", prompt)], [chosen, rejected]) if is_all else None
    return None


def left_out(fields: Fields) -> str:
    """For a layout's description: the row's other columns of text, which no model is shown."""
    names = ", ".join(f"`{name}`" for name in unread_columns(fields, COLUMNS))
    return names and f", leaving out {names} (to show one, use --columns context=NAME)"


def has_preference(fields: Fields) -> bool:
    """Whether the row is meant as a pair, even if it is a faulty one."""
    if any(not is_null(fields.get(name)) for pair in _RANKED for name in pair):
        return True
    if not (names := _first_present(_UNRANKED, fields)):
        return False
    if _has_own_answer(fields):
        try:
            _winner(fields, names)
        except InputError:
            return False  # its `label` is of something else
    is_otherwise_read = "messages" in fields or "output" in fields
    return not (is_otherwise_read and fields.keys().isdisjoint((*_WINNERS, *_TICKED)))


def _has_own_answer(fields: Fields) -> bool:
    """Whether a reward model has something to score in the row without its two answers."""
    match fields:
        case {"output": [_, *_]} | {"messages": [*_, {"role": "assistant"}]}:
            return True
    return False


class PreferenceReader:
    """Reads one data set's rows, which may be in several layouts."""

    def __init__(self) -> None:
        self._has_prompts: bool | None = None

    def read(self, fields: Fields) -> Preference:
        for name in MEDIA:
            if has_content(fields.get(name)):
                raise InputError(
                    f"has `{name}`, and only text can be shown; "
                    f"to judge the text alone, give --columns {name}="
                )
        if names := _first_present(_RANKED, fields):
            return self._read(fields, *names)
        if not (names := _first_present(_UNRANKED, fields)):
            raise _no_answers(fields)
        if not (
            fields.keys().isdisjoint(_WINNERS) or _winner_column(fields) or "winner_tie" in fields
        ):
            return Preference(f"`{names[0]}` and `{names[1]}`", [], [], "no winner is given")
        column, winner = _winner(fields, names)
        layout = f"two answers, `{names[0]}` and `{names[1]}`, with the winner in `{column}`"
        if winner is None:
            return Preference(layout, [], [])
        preference = self._read(fields, names[winner], names[1 - winner])
        return Preference(layout, preference.chosen, preference.rejected)

    def saw_a_prompt(self) -> None:
        if self._has_prompts is False:
            raise InputError("has a `prompt`, which the rows before it lack")
        self._has_prompts = True

    def _read(self, fields: Fields, better: str, worse: str) -> Preference:
        chosen, rejected = _answers(fields, better), _answers(fields, worse)
        sides, layout = [*chosen, *rejected], _layout(fields, better, worse)
        if asked := question_in(fields, answers=[side[-1].content for side in sides]):
            self.saw_a_prompt()
        elif all(len(side) == 1 for side in sides):
            layout, sides = self._with_implicit_prompt(fields, [side[0].content for side in sides])
        if not asked and not all(is_said(t.content, sides[0]) for t in earlier_turns(fields)):
            sides = [[*earlier_turns(fields), *side] for side in _in_context(asked, sides)]
        whole = [with_instructions(turns, fields) for turns in _in_context(asked, sides)]
        return Preference(layout, whole[: len(chosen)], whole[len(chosen) :])

    def _with_implicit_prompt(self, fields: Fields, texts: list[str]) -> tuple[str, list[Turns]]:
        transcripts = list(map(transcript_turns, texts))
        if all(transcripts):
            return "hh-rlhf's transcripts", transcripts
        # Answers often open alike, so any sign of a prompt under another name rules this out.
        others = [n for n, v in fields.items() if isinstance(v, str | list) and n not in _NAMES]
        opening = shared_opening(texts)
        opening = opening[: max(map(opening.rfind, " \n")) + 1].rstrip()
        if self._has_prompts or len(others) > 2 or not opening:
            raise no_prompt(fields)
        self._has_prompts = False
        return "TRL's texts, whose shared opening is the prompt", [
            [Message("user", opening), Message("assistant", text[len(opening) :])] for text in texts
        ]


def candidates_of(wholes: Sequence[Turns]) -> Candidates:
    """The turns that all conversations share are the prompt, and the rest of each its answer."""
    first, shared = wholes[0], 0
    while all(shared < len(turns) - 1 and turns[shared] == first[shared] for turns in wholes):
        shared += 1
    answers = [turns[shared:] for turns in wholes]
    if shared and all(len(own) == 1 and own[0].role not in ("user", "tool") for own in answers):
        return Candidates(first[:shared], [own[0].content for own in answers])
    return Candidates(first[:shared], list(map(as_text, answers)), whole=list(wholes))


def _first_present(pairs: Sequence[tuple[str, str]], fields: Fields) -> tuple[str, str] | None:
    for first, second in pairs:
        has_both = first in fields and second in fields
        if has_both and not (is_null(fields[first]) and is_null(fields[second])):
            return first, second
    return None


def _no_answers(fields: Fields) -> InputError:
    missing = "rejected" if not is_null(fields.get("chosen")) else "chosen"
    advice = f"; name another with --columns {missing}=NAME" if fields else ""
    return InputError(f"Object missing required field `{missing}`{fields_present(fields)}{advice}")


def _answers(fields: Fields, name: str) -> list[Turns]:
    """A list of messages is one answer. A list of texts, or of such lists, is several."""
    value = fields[name]
    if isinstance(value, Mapping) and "0" in value:
        raise InputError(f"`{name}` is not an answer{fields_present(fields)}")
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | list | tuple):
        parts = {f"{name}[{place}]": each for place, each in enumerate(value)}
        return [_answer(parts, part) for part in parts]
    return [_answer(fields, name)]


def _answer(fields: Fields, name: str) -> Turns:
    turns = column_of(fields, name, "assistant")
    return turns if len(turns) > 1 else [Message("assistant", turns[0].content)]


def _in_context(asked: Turns, sides: list[Turns]) -> list[Turns]:
    """Each side after the prompt. A bare answer replies to the last question of the other."""
    opening = asked
    if told := next((side for side in sides if len(side) > 1), None):
        whole = _after(asked, told)
        ends = [place for place, turn in enumerate(whole, 1) if turn.role == "user"]
        if not asked or told[0].role != "assistant":
            opening = whole[: ends[-1] if ends else -1]
    return [_after(asked, side) if len(side) > 1 else [*opening, *side] for side in sides]


def _after(asked: Turns, side: Turns) -> Turns:
    """The prompt and then the side, without the prompt's turns that the side repeats."""
    own = [turn for turn in side[:-1] if turn.role == "user"]
    if not (own and asked and asked[-1].role == "user"):
        is_repeated = len(side) > len(asked) and side[: len(asked)] == asked
        return side if is_repeated else [*asked, *side]
    question = asked[-1]
    if side[0].role == "assistant":
        is_repeated = question in own
    else:
        is_repeated = is_said(question.content, own) or is_said(own[0].content, [question])
    if not is_repeated:
        return [*asked, *side]
    if len(own) == 1 and _says_more(question, side):
        side = [question if turn is own[0] else turn for turn in side]
    return [*(turn for turn in asked[:-1] if not is_said(turn.content, side)), *side]


def _says_more(question: Message, side: Turns) -> bool:
    """Whether the prompt has words that the side leaves out, and is not the side in a template."""
    if is_said(question.content, side):
        return False
    rest = " ".join(question.content.split())
    for turn in side[:-1]:
        rest = rest.replace(" ".join(turn.content.split()), "", 1)
    return any(map(str.isalnum, rest)) and not re.search(_CHAT_MARKUP, rest)


def _layout(fields: Fields, better: str, worse: str) -> str:
    values = fields[better], fields[worse]
    if better == "preferred_output":
        return "OpenAI's preference format"
    if any(isinstance(v, list | tuple) and isinstance(v[0], str | list | tuple) for v in values):
        return LISTS
    if is_given(fields.get("conversations")):
        return "ShareGPT's conversations"
    if not all(isinstance(value, str) for value in values):
        return "TRL's conversations"
    if is_given(fields.get("instruction")):
        return "Alpaca's instruction and input"
    used = [name for name in PROMPT_COLUMNS if is_given(fields.get(name))]
    return f"{', '.join(f'`{name}`' for name in (*(used or ['prompt']), better))} and `{worse}`"


def numbered_winner(fields: Fields) -> tuple[str, str, bool] | None:
    """If the answers are numbered: the winner's column, its 0, 1 or 2, and if that is one's."""
    names, column = _first_present(_UNRANKED, fields), _winner_column(fields)
    if (
        names
        and column
        and names[0][-1].isdecimal()
        and (number := _spelt(fields[column])) in ("0", "1", "2")
    ):
        return column, number, number in (names[0][-1], names[1][-1])
    return None


def _winner_column(fields: Fields) -> str | None:
    return next((name for name in _WINNERS if is_given(fields.get(name))), None)


def _winner(fields: Fields, names: tuple[str, str]) -> tuple[str, int | None]:
    """The column that names the winner, and which answer that is: 0, 1, or `None` for a tie."""
    ticks = [_spelt(fields.get(name)) in ("1", "true") for name in _TICKED]
    if ticks.count(True) == 1:
        return "winner_*", (0, 1, None)[ticks.index(True)]
    if not (column := _winner_column(fields)):
        raise InputError(
            f"has `{names[0]}` and `{names[1]}`, but no `winner`"
            f"{fields_present(fields)}; name another with --columns winner=NAME"
        )
    written = _spelt(fields[column])
    if written in _TIES or (written == "1.5" and names[0].endswith("1")):
        return column, None
    for side, name in enumerate(names):
        if written in (*_SPELLINGS[side], _spelt(name), name[-1]):
            return column, side
    models = [_spelt(fields.get(name)) for name in ("model_a", "model_b")]
    if models.count(written) == 1:
        return column, models.index(written)
    if fields[names[0]] == fields[names[1]]:
        return column, None
    first, second = (name[-1].upper() for name in names)
    reason = ", which may count from 0 or from 1" if written.isdecimal() else ""
    raise InputError(f"`{column}` is {fields[column]!r}{reason}; write {first}, {second} or tie")


def _spelt(value: object) -> str:
    return as_whole(value).casefold().replace(" ", "").replace("_", "").strip("[]")
