"""Decides which of the verdicts that a reply mentions is the one that the judge meant.

A reader finds the mentions in its own format. Here each is weighed by the words around it, and
the weightiest decide. If those disagree, and the judge did not correct itself, there is no verdict.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple


class Weight(IntEnum):
    DISMISSED = 0
    """Named only to be ruled out, or as one of the options: "not [[A]]", "[[A]] or [[B]]"."""
    ASIDE = 1
    """Inside a quotation, or about one aspect: "Style rating: 4"."""
    PLAIN = 2
    CLOSING = 3
    """The reply's last words, as what something is: "...but the shorter is [[B]]"."""
    STATED = 4
    """Given as the verdict: "I pick [[A]]", "Rating: 8", or alone on a line."""
    FINAL = 5
    """Called final or overall."""


class Mention(NamedTuple):
    value: Any
    """`None` where a verdict should stand and something else does: "Verdict: unsure"."""
    start: int
    end: int
    weight: Weight | None = None
    """Given where the format decides it. Otherwise the sentence does."""
    is_labelled: bool = False


class Reading(NamedTuple):
    verdict: Any = None
    conflicting: bool = False
    """The reply names more than one verdict, whether or not it settles on one."""

    @property
    def remarks(self) -> dict[str, bool]:
        """What a vote records beside its verdict."""
        return {"conflicting": True} if self.conflicting else {}


# These are compiled on first use. Few replies need them, and start-up counts.
_REACH = 120
_MOST_WEIGHED = 50
"""From each end of a reply. One with more mentions is going round in a loop."""
_MARKUP = r"[ \t*_`\"'“”‘’()\u200b-\u200d\u2060\ufeff]*"
_NOUN = r"(?:(?:assistant|response|answer|output|option)\s+)?"
_DISMISSED_BEFORE = rf"""(?ix) (?:
    \b(?: not | never | than | over | unlike | followed\ by | instead\ of | beats | outperforms
        | ahead\ of | compared\ (?:to|with) | (?:superior|preferable)\ to | if | whether
        | neither | nor | (?:might|may|could)\ (?:think|argue) | confidence:
        | (?:worst|weakest|loser|runner-up|second[- ](?:best|place))(?:\ \w+)?(?:\ is|:) | second: )
    | (?:not|n['’]t|never)\ (?: pick | choose | select | say | be | give\ it(?:\ an?)? | think
        | recommend | prefer | go\ (?:with|for) | vote\ for )
    | \]\]\ ?> | 不是 | 而非 | 优于
) {_MARKUP} {_NOUN} \Z"""
_ATTRIBUTED = r"""(?ix)
    \b(?: says | said | writes | wrote | claims | ends\ with | asks\ for | contains )
    [:,]? \ (?: ["“`] [^"“”`]* | '[^']* ) \Z"""
_IN_QUOTED_BLOCK = r"""(?ix)
    \b(?: says | said | writes | wrote | ends\ with | contains | includes | tried ) [\w\ ]{0,30} :
    \s* ``` \w* \n [^`]* \Z"""
_EXAMPLE = r"(?i)\b(?:looks? like|format is|for example|e\.g\.)\W*\Z"
_DISMISSED_AFTER = r"""(?ix) [ \t*_`"'”’)]* (?:
    (?: is | was | seems | comes ) \s+ (?:(?:an?|the|clearly|slightly|much|also)\s+)*
        (?: close | worse | worst | weaker | weakest | wrong | incorrect | inferior | second
            | too | not(?!\ only) | no ) \b
    | (?: if | unless | would\ (?:mean|need|require) | means | errs | fails | loses ) \b
    | 有误 | 错误 | 较差
)"""
_CONDITION = r"[ *_`\"']*if\b"
_SUPPOSED = r"""(?ix) (?:\A|[.!?]) \W* (?: (?:if|had|were|once)\b [^.!?]* (?:would|could|'d)
    | with\b [^.!?]* (?<!I\ ) (?:would|could) ) \b [^.!?]* \Z"""
_HEDGED = r"(?i)\b(?:may|might)\ (?:\w+\ ){1,2}\W*\Z"
_IS = r"(?i)(?:\b(?:is|it's|be|say|an?|ist|est|es|è|é|(?:better|best) \w+)|[是为选])\W*\Z"
_LABELLED = r"(?i)(?:verdict|rating|score)[*_]*:\W*\Z"
_FINAL_BEFORE = r"(?i)\b(?:final|overall)\b[^.!?\n]{0,40}\s*[*_ ]*\Z|最终.{0,12}\Z"
_STATED_BEFORE = rf"""(?ix) (?:
    \b(?: pick | choose | chose | select | prefer | recommend(?:\ choosing)? | go\ with | vote\ for
        | (?:go|opt)\ for | lean\ to(?:wards?)? | settle\ on | favou?r
        | so | therefore | thus | hence | goes\ to
        | (?: verdict | winner | choice | decision | conclusion | result | rating | score | answer
            | better | best | one ) {_MARKUP} (?: is | would\ be | (?=:) ) )
    | 综上 | 因此 | 所以 | 结论
) [,:：，]? {_MARKUP} \s* {_MARKUP} {_NOUN} \Z"""
WINS = r"""(?ix: (?:'s\ \w+)? [ *_]* (?:
    (?: is | was | did | does | seems ) \s+ (?:(?:the|clearly|slightly|much|overall|therefore)\s+)*
        (?: better | best | winner | superior | preferred | preferable | stronger )
        (?= [*_]* (?: [.,;:!\r\n] | \Z | \ (?: than | overall | because | as | since | of | fit
            | one | choice | answer | response | output ) \b ) )
    | \ ?(?: wins | beats | outperforms ) \b (?! \ (?:on|at|in) \b )
))"""
"""What follows the name of an answer that is said to be the best, and not only in one respect."""
_LISTED = r"(?i)[\s*_`\"',/|&=]*(?:(?:or|and|vs\.?|versus|或|和)[\s*_`\"']*)?"
_ASPECT = r"\A[\s*#-]*(?:[2-9][.)]|\w+(?: \w+)?[*_]*:)[\s*_]*\Z"
_REVISION = r"""(?ix) \b(?: wait | correction | on\ (?:reflection|second\ thoughts?)
    | closer\ (?:look|inspection) | (?<!\w\ ) actually | but\ actually
    | reconsider\w* | revis(?:e|ed|ing) | chang(?:e|ed|ing)\ my | my\ mistake | I\ was\ wrong
    | at\ first | initially | re-?(?:read|check|evaluat|examin)\w* ) \b | 更正"""


def settle(reply: str, mentions: Sequence[Mention]) -> Reading:
    """The verdict that the mentions come to, or none."""
    mentions = sorted(mentions, key=lambda mention: mention.start)
    is_mixed = len({mention.value for mention in mentions} - {None}) > 1
    del mentions[_MOST_WEIGHED:-_MOST_WEIGHED]
    weighed = [(_weight(reply, mentions, place), each) for place, each in enumerate(mentions)]
    weighed = [
        (weight, mention)
        for weight, mention in weighed
        if weight > (Weight.CLOSING if mention.value is None else Weight.DISMISSED)
    ]
    return Reading(_decide(reply, weighed) if weighed else None, is_mixed)


def _decide(reply: str, weighed: list[tuple[Weight, Mention]]) -> Any:
    most = max(weight for weight, _ in weighed)
    *earlier, last = [mention for weight, mention in weighed if weight == most]
    later = [
        each for weight, each in weighed if each.start > last.start and weight >= Weight.STATED
    ]
    if later and _is_revised(reply, last, later[-1]):
        return later[-1].value
    if len(later) == 1 and later[0].value != last.value and _is_last_line(reply, later[0]):
        return None  # one verdict is called final, and another stands where it was asked for
    rivals = [mention for mention in earlier if mention.value not in (None, last.value)]
    if not rivals or (most >= Weight.PLAIN and _is_revised(reply, rivals[-1], last)):
        return last.value
    if most < Weight.STATED or not _is_last_line(reply, last):
        return None
    # Judges are asked to end with the verdict, so a labelled last line replaces one draft.
    before = reply[max(last.start - _REACH, 0) : last.start]
    is_redrafted = len(rivals) == 1 and (last.is_labelled or re.search(_LABELLED, before))
    has_walked_through = any(mention.value == last.value for mention in earlier[:-1])
    return last.value if is_redrafted or has_walked_through else None


def _is_last_line(reply: str, mention: Mention) -> bool:
    return not _has_words(reply[mention.end :].partition("\n")[2])


def _is_revised(reply: str, draft: Mention, later: Mention) -> bool:
    return bool(re.search(_REVISION, reply[max(draft.start - 20, 0) : later.start]))


def _weight(reply: str, mentions: Sequence[Mention], place: int) -> Weight:
    mention = mentions[place]
    before = reply[max(mention.start - _REACH, 0) : mention.start]
    line = before.rpartition("\n")[2]
    after = reply[mention.end : mention.end + _REACH]
    neighbours = mentions[max(place - 1, 0) : place + 2]
    if re.search(_ATTRIBUTED, line) or _is_listed(reply, neighbours, mention):
        return Weight.DISMISSED
    if re.match(_CONDITION, after) if mention.is_labelled else _is_ruled_out(line, after):
        return Weight.DISMISSED
    if "```" in before and re.search(_IN_QUOTED_BLOCK, before):
        return Weight.DISMISSED
    weight = _by_sentence(before, line, after) if mention.weight is None else mention.weight
    return min(weight, _most_weight(_introduction(before, line)))


def _introduction(before: str, line: str) -> str:
    """The words that lead to a mention. They may end the line above, with a colon."""
    if _has_words(line):
        return line
    above = before.removesuffix(line).rstrip().removesuffix("```json").rstrip()
    return above.rpartition("\n")[2] if above.endswith(":") else line


def _most_weight(lead: str) -> Weight:
    """The most that a mention can weigh after `lead`: less in a quotation, example or guess."""
    if not lead:
        return Weight.FINAL
    if _is_quoted(lead) or re.search(_EXAMPLE, lead):
        return Weight.ASIDE
    return Weight.PLAIN if re.search(_SUPPOSED, lead) or re.search(_HEDGED, lead) else Weight.FINAL


def _is_ruled_out(line: str, after: str) -> bool:
    return bool(re.search(_DISMISSED_BEFORE, line) or re.match(_DISMISSED_AFTER, after))


def _by_sentence(before: str, line: str, after: str) -> Weight:
    rest = after.partition("\n")[0]
    is_declared = re.search(_STATED_BEFORE, before) or re.match(WINS, after)
    if re.search(_FINAL_BEFORE, before) and (is_declared or not _has_words(rest)):
        return Weight.FINAL
    if is_declared or (not _has_words(before) and re.match(r"[*_]*[.,] ", after)):
        return Weight.STATED
    if _has_words(rest) or re.match(_ASPECT, line):
        return Weight.PLAIN
    if not _has_words(re.split(r"[.:!。：]", line)[-1]):
        return Weight.STATED
    return Weight.CLOSING if re.search(_IS, line) and not _has_words(after) else Weight.PLAIN


def _is_listed(reply: str, neighbours: Sequence[Mention], mention: Mention) -> bool:
    """Whether it stands beside another verdict, as when a judge repeats the options."""
    if mention.is_labelled:
        return False
    gaps = (
        reply[min(other.end, mention.end) : max(other.start, mention.start)]
        for other in neighbours
        if other.value not in (None, mention.value) and not other.is_labelled
    )
    return any(len(gap) < 20 and "\n" not in gap and re.fullmatch(_LISTED, gap) for gap in gaps)


def _is_quoted(line: str) -> bool:
    """Whether the line ends inside a quotation that holds more than the marker."""
    if line.lstrip().startswith("> "):
        return True
    opened = line.rpartition("“")[2] if line.count("“") > line.count("”") else ""
    return _has_words(line.rpartition('"')[2] if line.count('"') % 2 else opened)


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
