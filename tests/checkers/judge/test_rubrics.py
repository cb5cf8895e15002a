"""Templates and schemas: checked whole before any request, limited, and lenient with replies."""

import json
from pathlib import Path

import jinja2
import pytest

from checkers import Judge
from checkers.judging import limited_jinja
from checkers.judging.structured import Structured
from checkers.judging.template import Template
from engine import InputError
from tests.support.judges import Scripted, run

SCORE = {"type": "integer", "minimum": 1, "maximum": 10}
SCHEMA = {
    "type": "object",
    "properties": {"score": SCORE, "reason": {"type": "string"}},
    "required": ["score"],
}
OBJECTS = {
    "{'score': 8, 'reason': 'ok'}": 8,
    '{"score": 8, "reason": "ok",}': 8,
    '{"score": 8, "reason": "one\ntwo"}': 8,
    r'{"score": 8, "reason": "uses \(x\) and \frac{1}{2} well"}': 8,
    '{"score": "8"}': 8,
    '{"score": 8}\nNote: the code returns {} for no input.': 8,
    '{"score": 8}\nThe code returns {"total": 3}.': 8,
    '{score: 8, reason: "ok"}': 8,
    '{"reason": "it says "hello" twice", "score": 8}': 8,
    '{"reason": "ok"\n"score": 8 // of ten\n}': 8,
    "{“score”: 8, “reason”: “ok”}": 8,
    '```json\n{"reason": "ok", "score": 8\n```': 8,
    '{"parts": [{"score": 3}], "score": 8,}': 8,
    '{"parts": [{"score": 3}], "score": 8}': 8,
    '{{"score": 8}}': 8,
    '[{"score": 8}]': 8,
    'It prints {"a": 1 and stops.\n{"score": 8}': 8,
    f'Given {json.dumps(SCHEMA)}:\n{{"score": 8}}': 8,
    '{"score": 3}\nWait, I misread it.\n{"score": 8}\nSorry.': None,
    '{"score": 3}\nThat is the first claim.\n{"score": 8}\nThat is the second.': None,
    '{"score": 3, "score": 8}': None,
    '{"score": 8}\n{"score": 11}': None,
    '{"score": 7 or 8}': None,
    '{"score": 7,5}': None,
    '{"score": 4/5}': None,
    '{"score": "7.5"}': None,
    '{"score": true}': None,
    '{"score": }': None,
    '{"a":' * 5000: None,
}


def verdict(schema, reply, **options):
    structured = Structured(schema, None)
    return structured.verdict_in(structured.parse(reply, **options).verdict)


@pytest.mark.parametrize(("reply", "meant"), OBJECTS.items(), ids=range(len(OBJECTS)))
def test_an_object_is_read_as_it_was_meant(reply, meant):
    assert verdict(SCHEMA, reply) == meant


@pytest.mark.parametrize("reply", ['{"reason": "ok", "score": 1', '{"parts": [{"score": 3}], "sc'])
def test_an_object_that_was_cut_off_is_not_completed(reply):
    assert verdict(SCHEMA, reply, is_whole=False) is None


@pytest.mark.parametrize(
    ("field", "reply", "meant"),
    [
        ({"type": "boolean"}, "{'verdict': True}", "true"),
        ({"type": "boolean"}, '{"verdict": "False"}', "false"),
        ({"enum": ["pass", "fail"]}, '{"verdict": "Fail"}', "fail"),
        ({"enum": ["pass", "fail"]}, '{"verdict": fail}', "fail"),
        ({"enum": ["pass", "fail"]}, '{"verdict": "pass"}\nIt returns {}.', "pass"),
        ({"type": "boolean"}, '{"verdict": "maybe"}', None),
    ],
)
def test_a_value_is_given_the_type_that_its_schema_asks_for(field, reply, meant):
    assert verdict({"properties": {"verdict": field}}, reply) == meant


def nested(part, **more):
    return {"properties": {"score": SCORE, "notes": {"items": {"properties": {"x": part}}}}, **more}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": nested({"$ref": "#/$defs/Nte"}, **{"$defs": {"Note": {}}})}, r"#/\$defs/Nte"),
        ({"schema": nested({"$ref": "notes.json"})}, "notes.json, which it does not have"),
        ({"schema": nested({"$ref": "#/x/a"}, x={"a": {"$ref": "#/x/b"}})}, "#/x/b"),
        ({"schema": nested({}, allOf=[{"$ref": "#"}])}, "endless loop"),
        ({"schema": nested({"pattern": "(a"})}, "not a JSON schema"),
        ({"schema": {"type": "array", "items": SCORE}}, "must describe an object"),
        ({"template": "{{ row.values }}"}, r'is a method; write \["values"\]'),
        ({"template": "{{ lipsum(10000) }}"}, "over the limit"),
    ],
)
async def test_a_fault_anywhere_is_found_before_any_request(options, message):
    model, options = Scripted(""), {"schema": SCHEMA, "template": "{{ say }}", **options}
    with pytest.raises(InputError, match=message):
        await run(Judge(model=model, dataset=[{"say": "a"}], **options))
    assert not model.requests


@pytest.mark.parametrize(
    ("fault", "message"),
    [("{{ say | uper }}", "no filter `uper`"), ("{% include 'x' %}", "no file")],
)
async def test_a_fault_in_a_branch_is_refused_unless_no_row_can_reach_it(fault, message, caplog):
    template = "{{ response }} {{ lipsum(1) }}{% if not response %}" + fault + "{% endif %}"
    rows = [{"prompt": "q", "say": "a", "response": text} for text in ("r", "")]
    options = {"model": (model := Scripted('{"score": 8}')), "schema": SCHEMA, "template": template}
    with pytest.raises(InputError, match="row 2: the template failed"):
        await run(Judge(dataset=rows, **options))
    with pytest.raises(InputError, match=message):
        await run(Judge(dataset=[{"prompt": "q"}], generate=model, **options))
    assert not model.requests
    caplog.clear()
    await run(Judge(dataset=rows[:1], **options))
    assert len(model.requests) == 1
    assert message in caplog.text


def test_a_schema_may_hold_itself():
    schema = {"properties": {"score": SCORE, "parts": {"items": {"$ref": "#"}}}}
    assert verdict(schema, '{"score": 8, "parts": [{"score": 3}]}') == 8
    assert verdict(schema, '{"score": 8, "parts": [{"score": 30}]}') is None


@pytest.mark.parametrize("pattern", [r"^(\w+\s?)*$", r"^(\w|\w\w| )*$"])
@pytest.mark.parametrize("place", ["value", "name"])
def test_a_pattern_that_backtracks_ends(pattern, place):
    text = {"type": "string", "pattern": pattern}
    names = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    part = {"properties": {"x": text}} if place == "value" else names
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    schema = {"properties": {"score": SCORE, "note": part | dialect}}

    def reply(words):
        return json.dumps({"score": 8, "note": {"x": words} if place == "value" else {words: 1}})

    assert verdict(schema, reply("quite right")) == 8
    assert verdict(schema, reply("the answer is correct and complete " * 20 + "!")) is None


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(s=say) %}{% for a in say * 60 %}{% set n.s = n.s~n.s %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ say * 10 ** 10 }}",
        "{{ say | center(10 ** 10) }}",
        "{{ say.ljust(10 ** 10) }}",
        "{{ '%9999999999s' % say }}",
        "{{ '{:9999999999}'.format(say) }}",
    ],
)
def test_a_template_that_would_never_end_is_stopped(source, monkeypatch):
    monkeypatch.setattr(limited_jinja, "_MOST_SECONDS", 0.05)
    with pytest.raises(InputError, match=r"row 1: the template failed: .*limit"):
        Template(source + "{{ say }}").render({"say": "a"}, "row 1")


def test_the_limits_change_no_ordinary_template():
    template = Template(
        "{% set rule = '-' * 3 %}{% for turn in turns %}{{ loop.index }}/{{ loop.length }} "
        "{{ turn | indent(2, true) }}{{ rule if not loop.last }}{% else %}none{% endfor %}"
        "{{ ' %.1f' % 2 ** 3 }} {{ '%s' | format(10 ** 9) }} {{ '{:>2}'.format(7 % 4) }} "
        "{{ row | tojson }}"
    )
    assert template.render({"turns": ["a", "b"]}, "") == (
        '1/2   a---2/2   b 8.0 1000000000  3 {"turns": ["a", "b"]}'
    )


@pytest.mark.parametrize("template", ["{{ prompt }}", "{{ row['prompt'] }}", "{{ PROMPT }}"])
async def test_a_header_in_capitals_is_seen_in_any_case(template):
    Path("rows.csv").write_text("ID,PROMPT\n7,Why?\n")
    model = Scripted("yes")
    await run(Judge(model=model, dataset="rows.csv", template=template, choices=["yes", "no"]))
    assert model.requests[0].messages[0].content.startswith("Why?\n")


@pytest.mark.parametrize("say", ["<b>{{ 1 }}\r\n", "", 7, ["a"], b"a"])
def test_a_template_of_only_wording_and_names_renders_as_jinja_does(say):
    source = "A\r\n {{- say }} 100%s {# note #}{% raw %}{{ b }}{% endraw %}{{ say }}.\n"
    assert Template(source).render({"say": say}, "") == jinja2.Template(source).render(say=say)


def test_a_name_with_a_space_gets_advice():
    with pytest.raises(InputError, match=r'template:2: .*write row\["Customer Message"\]'):
        Template("Read this.\n{{ Customer Message }}")
