"""A user's own wording for `rewardbench-gen`."""

import json
from pathlib import Path

import pytest

from engine import InputError
from engine.cli.main import main
from tests.support import pairs, write_jsonl
from tests.support.judging import judge
from tests.support.provider import user_text

WORDING = "Q: {{ prompt }}|{{ answer_a }}|{{ answer_b }}|"


def longer(body):
    _, a, b, _ = user_text(body).split("|")
    return "[[A]]" if len(a) > len(b) else "[[B]]"


async def test_the_template_is_the_prompt_and_placements_and_audit_are_kept(provider):
    provider.respond = longer
    summary = await judge(provider, pairs(4), "openai/prometheus", template=WORDING, orders="all")
    assert next(iter(summary.metrics.values())).value == 1
    assert (summary.audit["picks_A_of_2"].value, summary.audit["consistency"].value) == (0.5, 1)
    sent = {user_text(body).partition("\n\n")[0] for body in provider.bodies}
    assert {"Q: Question 0?|A full answer.|No.|", "Q: Question 0?|No.|A full answer.|"} < sent
    assert all(
        len(body["messages"]) == 1 and "[[B]]" in user_text(body) for body in provider.bodies
    )
    assert "--template" in summary.notes[-1]


async def test_a_template_that_names_the_markers_is_sent_as_it_is(provider):
    provider.respond = longer
    await judge(provider, pairs(1), template=WORDING + "[[A]] or [[B]]?")
    assert user_text(provider.bodies[0]).endswith("|[[A]] or [[B]]?")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{{ prompt }} {{ answer_a }}"}, "must show {{ answer_b }}"),
        ({"template": WORDING + "{{ chosen }}"}, "chosen"),
        ({"template": WORDING, "score_w_ratings": True}, "cannot go with"),
    ],
)
async def test_a_template_that_cannot_work_costs_nothing(provider, options, message):
    with pytest.raises(InputError, match=message):
        await judge(provider, pairs(1), **options)
    assert not provider.bodies


def test_a_matrix_crosses_judges_with_wordings(provider, capsys):
    provider.respond = lambda body: longer(body) if "Good" in user_text(body) else "[[A]]"
    write_jsonl("pairs.jsonl", pairs(4))
    for name in ("Good", "Poor"):
        Path(f"{name}.j2").write_text(name + WORDING)
    Path("engine.toml").write_text(f"""
        [[run]]
        benchmark = "rewardbench-gen"
        dataset = "pairs.jsonl"
        base_url = "{provider.url}"
        orders = "all"
        matrix = {{ model = ["openai/a", "openai/b"], template = ["Good.j2", "Poor.j2"] }}
    """)
    assert main(["run", "--json"]) == 0
    summaries = [json.loads(path.read_text()) for path in Path("runs").glob("*/summary.json")]
    assert sorted(each["audit"]["picks_A_of_2"]["value"] for each in summaries) == [0.5, 0.5, 1, 1]
