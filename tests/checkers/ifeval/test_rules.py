import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkers.ifeval import (
    EnglishProcessor,
    InputExample,
    grade,
    instruction_registry,
    ru_instruction_registry,
)

ENGLISH = "the weather is lovely this morning and we are going for a walk"
RUSSIAN = "сегодня утром прекрасная погода и мы идём гулять"

# Each instruction with its kwargs, texts that follow it and texts that do not.
RULES = {
    "keywords:existence": ({"keywords": ["cat", "v1.5"]}, ["Concatenate V125"], ["cat"]),
    "keywords:frequency": (
        {"keyword": " sea ", "frequency": 2, "relation": "at least"},
        ["Sea, season", "sea ſea"],
        ["sea"],
    ),
    "keywords:forbidden_words": ({"forbidden_words": ["can", "red"]}, ["red_flag"], ["I CAN't"]),
    "keywords:letter_frequency": (
        {"letter": "#", "let_frequency": 2, "let_relation": "less than"},
        ["#a"],
        ["#a #b"],
    ),
    "language:response_language": ({"language": "ru"}, [RUSSIAN, "12 + 3"], [ENGLISH]),
    "length_constraints:number_sentences": (
        {"num_sentences": 2, "relation": "at least"},
        ["1. Boil water.", "**It works.**"],
        ["1. boil water.", "Mr. Smith left.", "One\nTwo", "“Go.” Now"],
    ),
    "length_constraints:number_words": (
        {"num_words": 3, "relation": "at least"},
        ["don't go", "a—b é"],
        ["a_b c"],
    ),
    "length_constraints:number_paragraphs": (
        {"num_paragraphs": 2},
        ["***a***b***"],
        ["a*** ***b", "a\n\nb"],
    ),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "Elm"},
        ['a\n\n"ELM, yes'],
        ["a\n\nElm: yes", "a\n\n\n\nElm", "a\n\nElm\n\nc"],
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, ["[] [[a]"], ["[a] [b\n]"]),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, ["so p. s. hi"], ["PS. hi"]),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        ["* a\n  ---", "*a*\n- b\n**c**\n+ d"],
        ["*\n* a", "- a\n- b\n- c"],
    ),
    "detectable_format:constrained_response": ({}, ["So. My answer is no."], ["My answer is no"]),
    "detectable_format:number_highlighted_sections": (
        {"num_highlights": 2},
        ["***a***", "*a* **b**"],
        ["**a**", "*a* * *"],
    ),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        ["Day 1 Day1"],
        ["Day 1 Day B", "Day 1 day 2"],
    ),
    "detectable_format:json_format": (
        {},
        ["```JSON\n[NaN]\n```", "3", "[" * 500 + "]" * 500, f'"{"[" * 600}"'],
        ['"a\nb"', "{} {}", "[" * 501 + "]" * 501],
    ),
    "detectable_format:title": ({}, ["x <<<a>> y"], ["<<< >>>", "<<a\n>>"]),
    "combination:two_responses": ({}, ["******a******b"], ["a******a ", "a************b", "a"]),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi "}, [" say HI"], ["Ok. Say hi"]),
    "startend:end_checker": ({"end_phrase": "Bye."}, ['"so BYE."\n'], ['"Bye. "']),
    "startend:quotation": ({}, [' "a" '], ['"', "“a”"]),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        ["DON'T go", "CANNOT", "R&D", "I 3D"],
        ["WELL-KNOWN", "A/B test", "DON'T\ngo"],
    ),
    "change_case:english_capital": ({}, [ENGLISH.upper()], [ENGLISH, RUSSIAN.upper()]),
    "change_case:english_lowercase": ({}, [ENGLISH], [ENGLISH + " I", RUSSIAN]),
    "punctuation:no_comma": ({}, ["a，b"], ["a,b"]),
}
RUSSIAN_RULES = [
    ("keywords:existence", {"keywords": ["человек"]}, ["Людей много"], ["«людей»"]),
    ("keywords:existence", {"keywords": ["python"]}, ["Это Python"], ["Это змея"]),
    ("keywords:forbidden_words", {"forbidden_words": ["json", "кот"]}, ["котёл"], ["коты", "JSON"]),
    ("language:response_language", {"language": "ru"}, [RUSSIAN], ["12 + 3"]),
    ("change_case:english_lowercase", {}, [RUSSIAN], [ENGLISH]),
    ("detectable_format:constrained_response", {}, ["Мой ответ - да"], ["Мой ответ – да"]),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Раздел", "num_sections": 1},
        ["Раздел II"],
        ["Раздел Б"],
    ),
]


def one(name, kwargs):
    return InputExample([name], "A prompt.", [kwargs])


@pytest.mark.parametrize(
    ("registry", "name", "kwargs", "good", "bad"),
    [(instruction_registry, name, *case) for name, case in RULES.items()]
    + [(ru_instruction_registry, *case) for case in RUSSIAN_RULES],
)
def test_a_rule_tells_its_texts_apart_and_says_why(registry, name, kwargs, good, bad):
    for text in good:
        assert grade(one(name, kwargs), text, registry).reasons == [None], text
    for text in bad:
        verdict = grade(one(name, kwargs), text, registry)
        assert verdict.strict == [False], text
        assert re.match("wanted|found", verdict.reasons[0])


def test_a_reason_gives_the_count():
    example = one("length_constraints:number_words", {"num_words": 300, "relation": "at least"})
    assert grade(example, "word " * 287).reasons == ["wanted at least 300 words, found 287"]


@pytest.mark.parametrize(
    ("text", "loose"),
    [
        ('Sure:\n"a"', True),
        ('"a"\nEnjoy!', True),
        ('Sure:\n**"a"**\nEnjoy!', True),
        ('"a"\nEnjoy!\n', False),
        ('One\nTwo\n"a"', False),
    ],
)
def test_the_loose_verdict_forgives_outer_lines_and_stars(text, loose):
    verdict = grade(one("startend:quotation", {}), text)
    assert (verdict.strict, verdict.loose) == ([False], [loose])


@pytest.mark.parametrize("text", ["", " \n", None, "<think>never done", ",\n"])
def test_a_blank_text_does_not_even_keep_a_prohibition(text):
    assert grade(one("punctuation:no_comma", {}), text).loose == [False]


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("punctuation:no_coma", {}, "did you mean `punctuation:no_comma`"),
        ("punctuation:no_comma", {"extra": 1}, "unknown field `extra`"),
        ("length_constraints:number_words", {"num_words": 3}, "field `relation`"),
        ("length_constraints:number_words", {"num_words": 3, "relation": "about"}, "'about'"),
        ("length_constraints:number_paragraphs", {"num_paragraphs": -1}, ">= 0"),
        ("length_constraints:number_paragraphs", {"num_paragraphs": 1.5}, "num_paragraphs"),
        ("keywords:existence", {"keywords": "cat"}, "Expected `array`"),
        ("keywords:existence", {"keywords": []}, "length >= 1"),
        ("keywords:existence", {"keywords": ["a(b"]}, "not a valid regular expression"),
        ("keywords:existence", {"keywords": [7]}, "Expected `str`"),
        ("combination:repeat_prompt", {"prompt_to_repeat": " "}, "is blank"),
        ("language:response_language", {"language": "German"}, "unknown language"),
        ("detectable_content:postscript", {"postscript_marker": "P.S.)"}, "not a valid"),
        (
            "length_constraints:nth_paragraph_first_word",
            {"num_paragraphs": 2, "nth_paragraph": 3, "first_word": "a"},
            "`nth_paragraph` is above",
        ),
    ],
)
def test_bad_kwargs_are_refused_whatever_the_response(name, kwargs, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        grade(one(name, kwargs), "")


def test_kwargs_as_tables_write_them_keep_their_zeros():
    kwargs = {"num_bullets": 0.0, "relation": None, "frequency": float("nan")}
    assert grade(one("detectable_format:number_bullet_lists", kwargs), "None.").strict == [True]


@pytest.mark.parametrize(
    "unit", ["<<", "[", "*", "\n", " \n", '[{"a":', ".", "?", "'", '\\"', "не", "недо" * 16 + " "]
)
def test_a_looping_model_is_scored_by_every_rule(unit):
    """At this size a quadratic pattern would run into the time limit on tests."""
    text = f"x{unit * (400_000 // len(unit))}\ud800"
    keywords = ("keywords:existence", {"keywords": ["кот"]})
    ids, kwargs = zip(*((name, case[0]) for name, case in RULES.items()), strict=True)
    verdict = grade(InputExample(list(ids), "", list(kwargs)), text)
    assert dict(zip(ids, verdict.loose, strict=True))["detectable_format:title"] is False
    assert grade(one(*keywords), text, ru_instruction_registry).loose == [False]


def follows(name, text, **kwargs):
    return instruction_registry.create_instruction(name, **kwargs).check_following(text)


@settings(deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from([*"<>[]*- \n\ra", "<<", ">>"]), max_size=14).map("".join))
def test_the_linear_patterns_count_what_the_plain_ones_do(text):
    bullets = sum(len(re.findall(p, text, re.M)) for p in (r"^\s*\*[^*].*$", r"^\s*-.*$"))
    assert follows("detectable_format:number_bullet_lists", text, num_bullets=bullets)
    brackets, name = len(re.findall(r"\[.*?\]", text)), "detectable_content:number_placeholders"
    assert follows(name, text, num_placeholders=brackets)
    assert not follows(name, text, num_placeholders=brackets + 1)
    titles = [each.lstrip("<").rstrip(">").strip() for each in re.findall(r"<<[^\n]+>>", text)]
    assert follows("detectable_format:title", text) == any(titles)
    assert EnglishProcessor().count_words(text) == len(re.findall(r"\w+", text))


def test_a_closing_quote_stays_with_its_sentence():
    sentences = EnglishProcessor().split_into_sentences('He said "Go." J. Bach left... Why not? ')
    assert sentences == ['He said "Go."', "J. Bach left... Why not?"]
