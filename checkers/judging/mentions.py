"""Decides which of the verdicts that a reply mentions is the one that the judge meant.

A reader finds the mentions in its own format. If they all agree, that is the verdict. Otherwise
the one in the strongest place decides, and if those disagree too, there is no verdict.
"""

import re
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple


class Place(IntEnum):
    PASSING = 0
    """Within a sentence, or about one aspect: "[[B]] cites a source", "Style rating: 4"."""
    STATED = 1
    """Given as the verdict: "I pick [[A]]", "Rating: 8", or a sentence by itself."""
    FINAL = 2
    """Called final or overall."""
    CLOSING = 3
    """The last line, which is where judges are asked to write it."""


class Mention(NamedTuple):
    value: Any
    """`None` where a verdict should stand and something else does: "Verdict: unsure"."""
    start: int
    end: int
    is_labelled: bool = False
    """It begins with its label, such as "Rating:"."""
    at_most: Place = Place.CLOSING
    """Lower for a form that the judge was not asked for."""


class Reading(NamedTuple):
    verdict: Any = None
    conflicting: bool = False
    """The reply names more than one verdict, whether or not it settles on one."""

    @property
    def remarks(self) -> dict[str, bool]:
        """What a vote records beside its verdict."""
        return {"conflicting": True} if self.conflicting else {}


# The patterns are compiled on first use, as start-up counts.
WINS = r"""(?ix: (?:'s\ \w+)? [ *_]* (?:
    \ is \ (?:(?:the|clearly|slightly|much)\ )* (?: better | best | winner )
        (?= [*_]* (?: [.,;:!\r\n] | \Z | \ (?: than | overall | because | as | fit | choice ) \b ) )
    | \ (?: wins | beats ) \b (?! \ (?:on|at|in) \b )
))"""
"""What follows the name of an answer that is said to be the best, and not only in one respect."""
_RULED_OUT = r"""(?ix) (?: \b(?: not | than | over | unlike | if | whether | neither | nor )
    | (?:not|n['’]t) \ (?: pick | choose | recommend | think ) ) [\ *_"(]* \Z"""
_QUOTED_FROM_THE_ANSWER = r"""(?ix) \b(?: says | said | wrote | ends\ with | contains | tried )
    (?: [:,]? \ (?: ["“`] [^"“”`\n]* | '[^'\n]* ) | [\w\ ]{0,30} : \s* ``` [^`]* ) \Z"""
_LABEL = r"(?i)\b(?:verdict|rating|score)\W*(?:is\W*)?\Z"
_STATES = r"(?i)(?:\b(?:pick|choose|prefer|so|therefore|(?:better|best|winner)(?: is|:))|综上)\W*\Z"
_FILLERS = r"(?i)\b(?:my|the|so|therefore|final|overall)\b|最终"
_FINAL = r"(?i)\b(?:final|overall)\b|最终"
_SENTENCE_END = r"[.!?](?!\d)|[\n。]"
_REACH = 120
_MOST_PLACED = 50
"""From each end of a reply. One with more mentions is going round in a loop."""


def settle(reply: str, mentions: Iterable[Mention]) -> Reading:
    """The verdict that the mentions come to, or none."""
    named = sorted(mentions, key=lambda mention: mention.start)
    is_mixed = len({mention.value for mention in named} - {None}) > 1
    del named[_MOST_PLACED:-_MOST_PLACED]
    own = [mention for mention in named if not _is_disowned(reply, mention)]
    placed = [(min(_place(reply, each), each.at_most), each) for each in own]
    if len(own) > 1 and _is_listed(reply, *own[-2:]):
        placed[-1] = min(placed[-2][0], placed[-1][0]), own[-1]
    # Something that is no verdict counts only as the judge's last word.
    counted = [
        (place, each.value)
        for place, each in placed
        if each.value is not None or (each is own[-1] and place >= Place.STATED)
    ]
    strongest = max((place for place, _ in counted), default=None)
    verdicts = {value for place, value in counted if place == strongest}
    return Reading(verdicts.pop() if len(verdicts) == 1 else None, is_mixed)


def _is_disowned(reply: str, mention: Mention) -> bool:
    before = _before(reply, mention)
    return bool(re.search(_RULED_OUT, before) or re.search(_QUOTED_FROM_THE_ANSWER, before))


def _place(reply: str, mention: Mention) -> Place:
    before, after = _before(reply, mention), reply[mention.end : mention.end + _REACH]
    lead, rest = re.split(_SENTENCE_END, before)[-1], re.split(_SENTENCE_END, after)[0]
    if mention.is_labelled:
        is_plain = not _has_words(re.sub(_FILLERS, "", lead.rpartition(",")[2]))
        lead += reply[mention.start : mention.end]
    else:
        is_plain = bool(re.search(_LABEL, lead)) or not _has_words(lead + rest)
    is_last = not _has_words(after.partition("\n")[2] if mention.is_labelled else after)
    if is_plain and is_last and mention.at_most == Place.CLOSING:
        return Place.CLOSING
    is_stated = is_plain or re.search(_STATES, lead) or re.match(WINS, after)
    if re.search(_FINAL, lead) and (is_stated or not (mention.is_labelled or _has_words(rest))):
        return Place.FINAL
    return Place.STATED if is_stated else Place.PASSING


def _is_listed(reply: str, first: Mention, second: Mention) -> bool:
    """Whether two verdicts stand side by side, as when a judge repeats the options."""
    between = reply[first.end : second.start]
    is_bare = not (first.is_labelled or second.is_labelled)
    return is_bare and first.value != second.value and not _has_words(between.replace("or", ""))


def _before(reply: str, mention: Mention) -> str:
    return reply[max(mention.start - _REACH, 0) : mention.start]


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
