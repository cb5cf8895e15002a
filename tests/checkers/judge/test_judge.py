import asyncio
import json
import random
from pathlib import Path

import pyarrow.parquet
import pytest

from checkers import Judge
from checkers.judging.audit import kappa
from checkers.judging.template import text_or_file
from checkers.judging.verdicts import Choices, Scale
from engine import Completion, Engine, InputError
from tests.support import in_process, read_jsonl
from tests.support.judges import Scripted
from tests.support.provider import failure, user_text

SCHEMA = {
    "type": "object",
    "properties": {
        "why": {"type": "string"},
        "grade": {"type": "integer", "minimum": 0, "maximum": 4},
    },
    "required": ["grade"],
}


class Says:
    """Replies with one of the comma-free parts of its prompt's first line."""

    def __init__(self, part=0):
        self.part, self.name = part, f"says-{part}"

    async def complete(self, request):
        return Completion(request.messages[-1].content.splitlines()[0].split("|")[self.part])


async def run(rows, model=None, **options):
    async with Engine() as shared:
        return await shared.run(
            Judge(model=model or Says(), dataset=rows, **{"template": "{{ say }}", **options}),
            "run",
        )


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("correct", "correct"),
        ("Reasons.\n\n**Verdict:** *Not Correct*.", "not correct"),
        ("Verdict: correct\nOn reflection, no.\nVerdict: not correct", "not correct"),
        ("[[correct]] at first; [[ not correct ]]", None),
        ("Verdict: correct, as it says so", "correct"),
        ("VERDICT:\n\u200bcorrect", "correct"),
        ("Correct. It adds up.", "correct"),
        ("Hm.\nnot correct", "not correct"),
        ("Verdict: correct\nVerdict: unsure", None),
        ("Verdict: correct or not correct", None),
        ("Correct, or rather not correct", None),
        ("It is hardly correct", None),
        ("incorrect", None),
        ("", None),
    ],
)
def test_reading_a_choice(reply, verdict):
    assert Choices(["correct", "not correct"]).read(reply) == verdict


@pytest.mark.parametrize(
    ("reply", "rating"),
    [
        ("7", 7),
        ("Rating: **7.5**", 7.5),
        ("Rating: 6/10", 6),
        ("Rating: 3\nRating: 8 out of 10, for depth", 8),
        ("[[10]]", 10),
        ("Step 1 is fine. I give it 4.", 4),
        ("Rating: 4/5", None),
        ("Rating: 7-8", None),
        ("Rating: 7,5", 7.5),
        ("Rating: 11", None),
        ("Rating: -3", None),
        ("On a scale of 1 to 10", None),
        ("Rating: 9\nRating: unsure", None),
        ("as in GPT4", None),
    ],
)
def test_reading_a_rating(reply, rating):
    assert Scale(1, 10).read(reply) == rating


async def test_agreement_and_kappa_of_a_known_table():
    table = {("yes", True): 20, ("yes", False): 5, ("no", True): 10, ("no", False): 15}
    rows = [
        {"say": say, "truth": "YES" if truth else "no"}
        for (say, truth), n in table.items()
        for _ in range(n)
    ]
    metrics = (await run(rows, choices=["yes", "no"], label="truth")).metrics
    values = {name: round(figure.value, 6) for name, figure in metrics.items()}
    assert values == {"agreement": 0.7, "kappa": 0.4, "share_yes": 0.5, "share_no": 0.5}


@pytest.mark.parametrize("cells", [["yy"] * 25 + ["yn"] * 5, ["yn", "ny"], ["yy", "nn"] * 15])
def test_kappas_interval_always_has_a_width(cells):
    figure = kappa(lambda: [(verdict, label, None) for verdict, label in cells])
    assert figure.high - figure.low >= 0.1


def test_kappas_interval_covers_the_truth():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        labels = draw.choices("ab", k=150)
        rated = [
            (label if draw.random() < 0.6 else draw.choice("ab"), label, None) for label in labels
        ]
        figure = kappa(lambda rated=rated: rated)
        covered += figure.low <= 0.6 <= figure.high
    assert 0.92 <= covered / 400 <= 0.98


async def test_an_ensemble_votes_on_choices_and_averages_ratings():
    panel = [Says(0), Says(1), Says(2)]
    summary = await run(
        [{"say": s} for s in ("a|a|b", "?|?|a", "a|b|?", "b|b|a")], panel, choices=["a", "b"]
    )
    assert (summary.metrics["score"].value, summary.counts.unreadable) == (2 / 3, 1)
    assert summary.audit["unreadable_votes"].value == pytest.approx(3 / 12)
    Path("run").rename("old")
    assert (await run([{"say": "2|?|5"}], panel, scale=(1, 5))).metrics["score"].value == 0.625


async def test_an_object_must_fit_its_schema():
    said = [
        '{"grade": 4}',
        'So {this}: ```{"why": "}", "grade": 2}```',
        '{"grade": 9}',
        '{"why": ""}',
        "{" * 9999,
    ]
    summary = await run([{"say": text} for text in said], schema=SCHEMA)
    assert (summary.metrics["score"].value, summary.counts.unreadable) == (0.75, 3)


def test_a_server_without_structured_output_is_asked_in_words(provider):
    provider.respond = lambda b: (
        failure(400, "no response_format") if "response_format" in b else '{"grade": 3}'
    )
    Path("rows.csv").write_text("the text,right\n{{ 7 * 7 }},3\n")
    Path("rubric.j2").write_text('Grade: {{ row["the text"] }}', encoding="utf-8-sig")
    Path("schema.json").write_text(json.dumps(SCHEMA))
    files = ["--dataset", "rows.csv", "--template", "rubric.j2", "--schema", "schema.json"]
    command = [
        "run",
        "judge",
        "--model",
        "m",
        "--base-url",
        provider.url,
        *files,
        "--label",
        "right",
        "-o",
        "run",
    ]
    assert "without the default json_schema" in in_process(*command).stdout
    assert user_text(provider.bodies[-1]).startswith("Grade: {{ 7 * 7 }}\n\nReply with one JSON")
    assert read_jsonl("run/results.jsonl")[0]["score"] == 1
    assert in_process("rescore", "run").returncode == 0
    Path("rubric.j2").write_text('Mark: {{ row["the text"] }}')
    assert "`prompt`" in in_process(*command).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"template": "{{ extra }}"},
            "row 2: in the template, 'extra' is undefined; the row has: say",
        ),
        ({"template": "{{ empty }}"}, "row 1: .*null"),
        ({"template": "{{ say.__class__.__mro__ }}"}, "unsafe"),
        ({"template": "{{ say }}{% include 'x' %}"}, "the template failed"),
        ({"template": "{{ say"}, "the template:1:"),
        ({"template": "absent.j2"}, "absent.j2: cannot be read"),
        ({"label": "extra"}, "row 1: `extra` is 'maybe'"),
        ({"label": "absent"}, "row 1: has no label"),
        ({"choices": ["a", "A"]}, "different names"),
        ({"scale": "1-5"}, "exactly one"),
        ({"choices": None, "scale": "5 1"}, "low to high"),
        ({"choices": None, "schema": {"type": 3}}, "not a JSON schema"),
    ],
)
async def test_a_bad_rubric_is_refused_before_any_request(provider, options, message):
    rows = [{"say": "a", "extra": "maybe", "empty": None}, {"say": "b"}]
    with pytest.raises(InputError, match=message):
        await run(rows, "openai/m", base_url=provider.url, **{"choices": ["a", "b"], **options})
    assert not provider.bodies


@pytest.mark.parametrize(
    "verdict",
    [
        {"$ref": "#/$defs/V"},
        {"anyOf": [{"$ref": "#/$defs/V"}, {"type": "null"}]},
        {"allOf": [{"enum": ["pass", "fail"]}]},
    ],
)
async def test_a_generated_schemas_verdict_is_found_behind_references(verdict):
    schema = {"$defs": {"V": {"enum": ["pass", "fail"]}}, "properties": {"verdict": verdict}}
    assert (await run([{"say": '{"verdict": "fail"}'}], schema=schema)).metrics["score"].value == 0


async def test_a_verdict_with_no_order_is_not_called_a_score():
    schema = {"properties": {"verdict": {"type": "string"}}}
    assert list((await run([{"say": '{"verdict": "fail"}'}], schema=schema)).metrics) == ["valid"]


@pytest.mark.parametrize(
    ("reply", "rating"),
    [("Excellent in step 1", None), ("Rating: 1", None), ("Rating: 7\nAs 1", 7)],
)
def test_a_reply_that_was_cut_off_needs_a_finished_marker(reply, rating):
    assert Scale(1, 10).read(reply, is_whole=False) == rating


def test_the_marker_that_was_asked_for_outranks_a_later_one():
    assert Scale(1, 10).read("Rating: 9\nConfidence score: 1") == 9
    assert Choices(["yes", "no"]).read("Verdict: yes\nScore: 4") == "yes"


async def test_a_column_of_a_kind_that_json_lacks_changes_nothing():
    columns = {"say": ["a"], "at": pyarrow.array([10**18 + 1], pyarrow.timestamp("ns"))}
    pyarrow.parquet.write_table(pyarrow.table(columns), "rows.parquet")
    assert (await run("rows.parquet", choices=["a", "b"])).metrics["score"].value == 1


class SaysItsSystem:
    async def complete(self, request):
        return Completion(request.messages[0].content)


async def test_a_system_message_may_be_a_file_whose_words_may_not_change():
    options = {"model": SaysItsSystem(), "choices": ["yes", "no"], "system": "system.txt"}
    with pytest.raises(InputError, match=r"system.txt: cannot be read"):
        await run([{"say": ""}], **options)
    Path("system.txt").write_text("yes\r\n", encoding="utf-8-sig")
    assert (await run([{"say": ""}], **options)).metrics["score"].value == 1
    assert (await run([{"say": ""}], **options | {"system": "yes"})).metrics["score"].value == 1
    Path("system.txt").write_text("no")
    with pytest.raises(InputError, match="whose `prompt` is worded differently"):
        await run([{"say": ""}], **options)


@pytest.mark.parametrize(
    ("say", "options", "message"),
    [
        (float("nan"), {"choices": ["a", "b"]}, "is null"),
        ("a", {"choices": ["a", "b"], "template": "Is {say} so?"}, "write a field as {{ name }}"),
        ("a", {"schema": {"verdict": "boolean"}}, "anything would fit"),
    ],
)
async def test_what_would_be_judged_to_no_purpose_is_refused(say, options, message):
    with pytest.raises(InputError, match=message):
        await run([{"say": say}], **options)


async def test_labels_and_choices_as_people_and_data_frames_write_them():
    Path("rows.csv").write_text("ID,say,Group\n7,1,1.0\n8,1,0.0\n")
    summary = await run(
        "rows.csv", choices=["1,", "0"], label="Group", template="{{ say }}|{{ ID }}"
    )
    assert summary.metrics["agreement"].value == 0.5
    assert {result["id"] for result in read_jsonl("run/results.jsonl")} == {"7", "8"}


@pytest.mark.parametrize(
    ("reply", "rating"),
    [
        ("I give it 3 or 4", None),
        ("Solid. 7,5", 7.5),
        ("<r>8/10</r>", 8),
        ("It is .5", None),
        ("Is it on a scale of 10?", None),
        ("See items 1,2", None),
        ("It says x = 5;", None),
        ("Good...8", 8),
        ("好。8", 8),
        ("Rating: **4**/5", None),
        ("Rating: 4 (out of 5)", None),
        ("Rating: 4 (out of 10)", 4),
    ],
)
def test_a_closing_number(reply, rating):
    assert Scale(1, 10).read(reply) == rating


@pytest.mark.parametrize("name", ["prompts/system", "system.yaml", "..\\system"])
def test_the_name_of_a_missing_file_is_not_a_system_message(name):
    with pytest.raises(InputError, match="cannot be read"):
        text_or_file(name)


@pytest.mark.parametrize("text", ["/no_think", "Say yes/no.", "只答是/否", "Strict."])
def test_a_short_system_message_is_not_a_files_name(text):
    assert text_or_file(text) == text


@pytest.mark.parametrize(("keep_inputs", "status"), [(True, 0), (False, 2)])
def test_rows_given_in_python_are_rescored_from_the_kept_inputs(keep_inputs, status):
    rows = [{"id": n, "turn": {"role": "user", "content": f"Q{n}"}} for n in range(6)]
    benchmark = Judge(
        model=Scripted(lambda text: "Verdict: yes"),
        dataset=rows,
        template="{{ turn }}",
        choices=["yes", "no"],
        shuffle=True,
        limit=4,
        keep_inputs=keep_inputs,
    )
    asyncio.run(Engine().run(benchmark, "run"))
    Path("run/results.jsonl").write_text("")
    assert in_process("rescore", "run").returncode == status
    assert [result["score"] for result in read_jsonl("run/results.jsonl")] == [1] * 4 * keep_inputs
