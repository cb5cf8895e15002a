"""Describes which of a prompt's instructions a response followed."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from engine.api.descriptions import Description, Text, as_text, mark_of, texts_in, texts_of
from engine.api.records import Result

_OF_CHECKS = ("instruction_id_list", "strict", "loose", "reasons")


def describe(result: Result, data: Any) -> Description:
    detail, example = result.detail, data["example"] if data else {}
    verdict = "followed" if result.score == 1 else "not followed"
    return Description(
        mark=mark_of(result),
        verdict=verdict if result.status == "scored" else None,
        outcome="",
        reply=detail.get("response") or "",
        explanation="; ".join(filter(None, detail.get("reasons", ()))),
        inputs=chain(
            texts_of("prompt", example.get("prompt")),
            texts_of("response", data and data.get("response")),
        ),
        findings=chain(_checks(detail, example.get("kwargs", [])), texts_in(detail, _OF_CHECKS)),
    )


def _checks(detail: Mapping[str, Any], arguments: list[dict[str, Any]]) -> Iterator[Text]:
    for number, name in enumerate(detail.get("instruction_id_list", ())):
        is_followed = detail["strict"][number]
        said = "followed" if is_followed else f"not followed: {detail['reasons'][number]}"
        if detail["loose"][number] and not is_followed:
            said += " (it passes the loose check)"
        given = arguments[number] if arguments else {}
        wanted = ", ".join(f"{k}={as_text(v)}" for k, v in given.items() if v is not None)
        yield Text(f"{name} ({wanted})" if wanted else name, said, is_followed)
