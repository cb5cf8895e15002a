"""The 25 instructions, shared by every language.

A rule returns `True`, or the reason for which the text fails. Each gives the reference's verdict,
quirks included, in time that is linear in the text.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from checkers.ifeval.rules import layout, lengths, wording

Rule = Callable[..., object]

STANDARD: Mapping[str, Rule] = MappingProxyType(
    {
        "change_case:capital_word_frequency": wording.capital_words,
        "change_case:english_capital": wording.all_capitals,
        "change_case:english_lowercase": wording.all_lower_case,
        "combination:repeat_prompt": wording.repeats_prompt,
        "combination:two_responses": layout.two_responses,
        "detectable_content:number_placeholders": layout.placeholders,
        "detectable_content:postscript": wording.postscript,
        "detectable_format:constrained_response": wording.set_answer,
        "detectable_format:json_format": layout.is_json,
        "detectable_format:multiple_sections": layout.sections,
        "detectable_format:number_bullet_lists": layout.bullets,
        "detectable_format:number_highlighted_sections": layout.highlights,
        "detectable_format:title": layout.title,
        "keywords:existence": wording.has_keywords,
        "keywords:forbidden_words": wording.avoids_words,
        "keywords:frequency": wording.keyword_frequency,
        "keywords:letter_frequency": wording.letter_frequency,
        "language:response_language": wording.in_language,
        "length_constraints:nth_paragraph_first_word": lengths.paragraph_opens_with,
        "length_constraints:number_paragraphs": lengths.paragraphs,
        "length_constraints:number_sentences": lengths.sentences,
        "length_constraints:number_words": lengths.words,
        "punctuation:no_comma": wording.no_comma,
        "startend:end_checker": wording.ends_with,
        "startend:quotation": layout.quoted,
    }
)


def refuse_contradiction(rule: Rule, kwargs: Mapping[str, Any]) -> None:
    """Raise `ValueError` for kwargs that are each valid, but not together."""
    if rule is lengths.paragraph_opens_with and kwargs["nth_paragraph"] > kwargs["num_paragraphs"]:
        raise ValueError("`nth_paragraph` is above `num_paragraphs`")
