"""What one result says, by the names that benchmarks give to the parts of their `detail`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

import msgspec

from engine import plugins
from engine.api.benchmark import Benchmark
from engine.api.records import ItemHeader, Result
from engine.errors import InputError
from engine.storage.manifest import Manifest

UNFINISHED = ("error", "not_run")

Subsets = Callable[[Result], Mapping[str, float | None]]
"""The subsets that a result counts in, each with what the item earned there."""

_SLOTS = {letter: slot for slot, letter in enumerate(ascii_uppercase)}
_LONGEST_CAUSE = 400


def subsets_in(manifest: Manifest) -> Subsets:
    return kind_of(manifest)._subsets_of


def kind_of(manifest: Manifest) -> type[Benchmark]:
    """The run's installed benchmark, or else `Benchmark`. One in a file is never imported."""
    if manifest.source is None and manifest.benchmark in plugins.names("benchmarks"):
        with suppress(InputError):
            kind: type[Benchmark] = plugins.load("benchmarks", manifest.benchmark)
            return kind
    return Benchmark


def name_of(item: ItemHeader) -> str:
    return f"{item.id}#{item.attempt}" if item.attempt > 1 else item.id


def has_failed(result: Result) -> bool:
    """Whether the item was evaluated, and earned less than full credit."""
    return result.status != "not_run" and result.score is not None and result.score < 1


def outcome_of(result: Result) -> str:
    """`right`, `partial` or `wrong` where the item has a right answer, and else its status."""
    detail = result.detail
    if (agrees := _agrees_with_label(result)) is not None:
        return "right" if agrees else "wrong"
    has_no_right_answer = detail.get("label", "") is None or "models" in detail
    if result.status != "scored" or result.score is None or has_no_right_answer:
        return result.status
    if "criteria" in detail:
        return "scored"
    return "right" if result.score == 1 else "partial" if result.score else "wrong"


def _agrees_with_label(result: Result) -> bool | None:
    """Whether the verdict matches the label, in a run with few labels. Ratings are rounded."""
    label, verdict = result.metadata.get("label"), result.detail.get("verdict")
    if label is None or verdict is None or "label" not in result.detail:
        return None
    is_rating = isinstance(verdict, int | float) and math.isfinite(verdict)
    return bool(label == (str(math.floor(verdict + 0.5)) if is_rating else verdict))


def verdict_of(result: Result) -> Any:
    """What the judge or the checks decided. A choice between answers is `chosen` or `rejected`."""
    detail = result.detail
    if result.status != "scored":
        return None
    if "verdict" in detail:
        return detail["verdict"]
    is_rated = "scores" in detail and result.reference_score is not None
    if is_rated or ("order" in detail and "lengths" in detail):
        return "chosen" if result.score == 1 else "split" if result.score else "rejected"
    if "instruction_id_list" in detail:
        return "followed" if result.score == 1 else "not followed"
    return detail.get("outcome")


def object_of(result: Result) -> Any:
    """For a judge with a schema, the object of a vote that agrees with the verdict."""
    votes = [vote for vote in records_in(result.detail, "votes") if vote.get("object") is not None]
    agreeing = [vote for vote in votes if vote.get("verdict") == result.detail.get("verdict")]
    return (agreeing or votes)[0]["object"] if votes and result.status == "scored" else None


def records_in(detail: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    """A list of objects, or nothing if a benchmark means something else by the name."""
    found = detail.get(name)
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def pick_of(vote: Mapping[str, Any], detail: Mapping[str, Any]) -> Any:
    """The number of the answer that a vote's letter stands for, or else its verdict."""
    verdict, order = vote.get("verdict"), vote.get("order") or detail.get("order")
    if "models" not in detail and isinstance(order, list) and isinstance(verdict, str):
        slot = _SLOTS.get(verdict, len(order))
        return order[slot] if slot < len(order) else verdict
    return verdict


def has_split_votes(result: Result) -> bool:
    detail = result.detail
    if not isinstance(votes := detail.get("votes"), list) or len(votes) < 2:
        return False
    if "models" in detail:  # a verdict there is about a slot, so only one order can be compared
        by_order = {
            (str(v.get("order")), str(v.get("verdict"))) for v in records_in(detail, "votes")
        }
        return max(Counter(order for order, _ in by_order).values(), default=0) > 1
    return len({str(pick_of(vote, detail)) for vote in records_in(detail, "votes")}) > 1


def votes_of(result: Result) -> list[tuple[str, dict[str, Any]]]:
    """Every vote, with what it was about if the item had several questions."""
    detail = result.detail
    votes = [("", vote) for vote in records_in(detail, "votes")]
    for criterion in records_in(detail, "criteria"):
        votes += [
            (str(criterion.get("criterion")), vote) for vote in records_in(criterion, "votes")
        ]
    ratings = detail.get("ratings")
    for number, of_answer in enumerate(ratings if isinstance(ratings, list) else (), 1):
        votes += [(f"answer {number}", vote) for vote in records_in({"": of_answer}, "")]
    return votes


def reply_of(result: Result) -> str:
    """The model's words, wherever the benchmark keeps them."""
    if votes := votes_of(result):
        return "\n\n".join(str(vote.get("reply", "")) for _, vote in votes)
    return str(result.detail.get("response") or result.detail.get("reply") or "")


def _explanation(result: Result) -> str:
    """The most telling text that a result has."""
    reasons = result.detail.get("reasons") or result.detail.get("reason")
    listed = reasons if isinstance(reasons, list) else [reasons]
    said = "; ".join(str(reason) for reason in listed if reason)
    if _agrees_with_label(result) is False:
        said = f"Against the label ({result.metadata['label']}): {reply_of(result)}"
    said = result.error or said or _points_lost(result) or reply_of(result).strip()
    return said or ("The reply is empty." if votes_of(result) else detail_text(result))


def is_in_favour(criterion: Mapping[str, Any]) -> bool | None:
    """Whether a checklist's verdict is good for the response. Negative points mark a fault."""
    verdict = criterion.get("verdict")
    return None if verdict is None else (verdict == "yes") == (criterion.get("points", 1) > 0)


def _points_lost(result: Result) -> str:
    criteria = records_in(result.detail, "criteria") if result.status == "scored" else []
    lost = [str(each.get("criterion")) for each in criteria if is_in_favour(each) is False]
    return f"Lost points on: {'; '.join(lost)}" if lost else ""


def detail_text(result: Result) -> str:
    return as_text(result.detail) if result.detail else ""


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def excerpt(result: Result, length: int) -> str:
    """A result's explanation as one line, with its end, because that is where a verdict stands.

    An error or a reason may exceed `length`, as its cause is often in the middle.
    """
    text = _explanation(result)
    if text in (result.error, result.detail.get("reason")):
        length = _LONGEST_CAUSE
    line = " ".join(text.split())
    if len(line) <= length:
        return line
    start, end = line[: length * 3 // 7], line[3 - length * 4 // 7 :]
    return f"{start.rpartition(' ')[0] or start} … {end.partition(' ')[2] or end}"
