"""`generate`, and a judge that grades answers which the row does not hold."""

import json
import os
from itertools import chain, count
from pathlib import Path

import pytest

from checkers import Generate, IFEval, Judge
from engine import Engine, InputError
from engine.cli.main import main
from tests.support import ROOT, need, read_jsonl, write_jsonl
from tests.support.batches import BatchProvider
from tests.support.provider import Provider, completion, failure, user_text

ROWS = [{"id": "a", "prompt": "2+2", "gold": "4"}, {"id": "b", "prompt": "3+3", "gold": "6"}]
ELSEWHERE = {"generate_base_url": "the writer's"}
RUBRIC = {"template": "{{ response }}={{ gold }}", "choices": ["yes", "no"]}


def says_four(body):
    return "<think>Hm.</think>4"


def compares(body):
    answer, gold = user_text(body).splitlines()[0].split("=")
    return f"Verdict: {'yes' if answer == gold else 'no'}"


@pytest.fixture
def writer():
    with Provider(says_four) as server:
        yield server


@pytest.fixture
def judge(provider):
    provider.respond = compares

    async def run(out="judged", **options):
        given = {"model": "openai/j", "base_url": provider.url, "dataset": ROWS, **RUBRIC}
        async with Engine() as engine:
            return await engine.run(Judge(**given | options), out)

    return run


async def generate(writer, rows, **options):
    async with Engine() as engine:
        benchmark = Generate(model="openai/w", base_url=writer.url, dataset=rows, **options)
        return await engine.run(benchmark, "answers")


async def test_prompts_and_conversations_are_answered_and_more_samples_add_only_their_calls(writer):
    turns = [
        {"role": r, "content": r} for r in ("system", "user", "assistant", "user", "assistant")
    ]
    rows = [{"uid": "u", "prompt": "Hi"}, {"messages": turns}, {"prompt": "Never asked"}]
    await generate(writer, rows, system="Ours.", limit=2)
    assert sorted(
        ([m["content"] for m in body["messages"]] for body in writer.bodies), key=len
    ) == [
        ["Ours.", "Hi"],
        ["Ours.\n\nsystem", "user", "assistant", "user"],
    ]
    summary = await generate(writer, rows, system="Ours.", limit=2, samples=3)
    assert (summary.counts.scored, len(writer.bodies)) == (6, 6)
    results = {(r["id"], r["attempt"]): r["detail"] for r in read_jsonl("answers/results.jsonl")}
    assert results["u", 3]["response"] == "4"
    assert results["2", 1]["columns"] == {"reference": "assistant"}


async def test_an_answer_that_was_cut_off_is_kept_and_counted(writer):
    writer.respond = lambda body: completion(
        "It is", "length" if "2" in user_text(body) else "stop"
    )
    summary = await generate(writer, ROWS)
    assert (summary.counts.truncated, summary.metrics["finished"].value) == (1, 0.5)
    assert {r["detail"]["response"] for r in read_jsonl("answers/results.jsonl")} == {"It is"}


async def test_its_folder_is_taken_by_judge_and_ifeval(writer, judge):
    await generate(writer, ROWS, samples=2)
    for out, options in {"a": {"dataset": "answers"}, "b": {"responses": "answers"}}.items():
        summary = await judge(out, **options)
        assert (summary.counts.scored, summary.metrics["score"].value) == (4, 0.5)
    more = await judge("c", dataset=[*ROWS, {"prompt": "New", "gold": "1"}], responses="answers")
    assert more.errors == {"no response to grade: it is missing": 1}
    await generate(writer, prompts := ROOT / "examples/ifeval/prompts.jsonl")
    async with Engine() as engine:
        assert (await engine.run(IFEval(dataset=prompts, responses="answers"))).counts.scored == 8


async def test_saved_responses_are_joined_by_the_whole_conversation(judge):
    def talk(first):
        return [{"role": "user", "content": first}, {"role": "user", "content": "Go on."}]

    rows = [{"messages": talk(gold), "gold": gold} for gold in "12"]
    saved = [{"messages": talk(gold), "response": gold} for gold in "21"]
    assert (await judge(dataset=rows, responses=saved)).metrics["score"].value == 1


async def test_the_answering_model_and_the_judge_share_no_setting(writer, provider, judge):
    summary = await judge(
        generate="openai/w",
        generate_base_url=writer.url,
        generate_temperature=0.9,
        generate_max_tokens=77,
        generate_system="Be right.",
        generate_price="1000,0",
        price="1,0",
        top_p=0.5,
        system="Be fair.",
    )
    assert summary.metrics["score"].value == 0.5
    assert summary.usage.cost == pytest.approx(2 * (0.1 + 0.0001))
    for server, expected in (
        (writer, ("w", 0.9, None, "Be right.")),
        (provider, ("j", 0, 0.5, "Be fair.")),
    ):
        seen = {
            (b["model"], b["temperature"], b.get("top_p"), b["messages"][0]["content"])
            for b in server.bodies
        }
        assert seen == {expected}
    assert (77 in writer.bodies[0].values(), 77 in provider.bodies[0].values()) == (True, False)


async def test_another_judge_or_rubric_does_not_pay_for_the_answers_again(writer, judge):
    answering = {"generate": "openai/w", "generate_base_url": writer.url, "generate_samples": 2}
    await judge("first", **answering)
    other = {"model": ["openai/x", "openai/y", "openai/z"], "template": "{{ gold }}={{ response }}"}
    summary = await judge("second", reuse="first", **answering, **other)
    assert (summary.counts.scored, (await judge("third", responses="first")).counts.scored) == (
        4,
        4,
    )
    assert len(writer.bodies) == 4


def command(text, capsys, status=0):
    assert main([*text.split(), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def never_the_same():
    numbers = count()
    return lambda body: str(next(numbers))


def answers_in(folder):
    return {r["id"]: r["detail"]["response"] for r in read_jsonl(f"{folder}/results.jsonl")}


def write_matrix(writer, provider, matrix, more=""):
    write_jsonl("rows.jsonl", ROWS)
    Path("engine.toml").write_text(f"""
        [[run]]
        benchmark = "judge"
        dataset = "rows.jsonl"
        base_url = "{provider.url}"
        generate = "openai/w"
        generate_base_url = "{writer.url}"
        generate_price = "1000,0"
        price = "0,0"
        template = "{RUBRIC["template"]}"
        choices = ["yes", "no"]
        {more}
        [run.matrix]
        {matrix}
    """)


@pytest.mark.parametrize("more", ["", "race = true"])
def test_the_cells_of_a_matrix_grade_one_set_of_answers(writer, provider, capsys, more):
    writer.respond, provider.respond = never_the_same(), compares
    write_matrix(writer, provider, 'model = ["openai/x", "openai/y"]', more)
    assert sum(cell["requests"] for cell in command("run --dry-run", capsys)) == 2 + 4
    costs = [cell["summary"]["usage"]["cost"] for cell in command("run", capsys)]
    assert sum(costs) == pytest.approx(0.2)
    write_matrix(writer, provider, 'model = ["openai/new", "openai/x", "openai/y"]', more)
    new, x, y = (cell["out"] for cell in command("run", capsys))
    assert answers_in(new) == answers_in(x) == answers_in(y)
    assert (len(writer.bodies), len(provider.bodies)) == (2, 6)
    assert command(f"rescore {new}", capsys)["counts"]["scored"] == 2


@pytest.mark.parametrize("matrix", ["seed = [0, 1]", "generate_temperature = [0.5, 1.0]"])
def test_cells_that_ask_otherwise_get_their_own_answers(writer, provider, capsys, matrix):
    provider.respond = compares
    write_matrix(writer, provider, matrix, 'model = "openai/j"')
    command("run", capsys)
    assert len(writer.bodies) == 4


@pytest.mark.parametrize("matrix", ['model = ["openai/j"]', 'generate = ["openai/w"]'])
def test_a_title_names_the_model_that_answered_once(writer, provider, capsys, matrix):
    provider.respond = compares
    write_matrix(writer, provider, matrix, 'model = "openai/j"')
    assert [run["title"] for run in command("run", capsys)] == ["judge openai/j generate=openai/w"]


def test_a_simulated_model_is_called_so_when_a_real_judge_grades_it(provider, capsys):
    provider.respond = compares
    write_jsonl("rows.jsonl", ROWS)
    words = f"run judge --dataset rows.jsonl --model openai/j --base-url {provider.url}"
    rubric = ["--template", RUBRIC["template"], "--choices", "yes", "no"]
    assert main([*words.split(), *rubric, "--generate", "simulated/small"]) == 0
    printed = capsys.readouterr().out
    assert "judge openai/j generate=simulated/small" in printed
    assert "Simulated models are scripts" in printed


def test_an_answer_that_one_cell_fails_to_get_is_asked_for_by_another(writer, provider, capsys):
    failures = [failure(500)]
    writer.respond, provider.respond = lambda body: failures.pop() if failures else "4", compares
    write_matrix(writer, provider, 'model = ["openai/x", "openai/y"]', "max_retries = 0")
    scored = [cell["summary"]["counts"]["scored"] for cell in command("run", capsys, 3)]
    assert (sorted(scored), len(writer.bodies)) == ([1, 2], 3)
    command("run", capsys)
    assert len(writer.bodies) == 3


def test_an_earlier_trys_batch_of_answers_serves_every_cell(provider, capsys):
    provider.respond = lambda body: "Verdict: yes"
    with BatchProvider() as server:
        write_matrix(server, provider, 'model = ["openai/x"]', "generate_batch = true")
        (first,) = command("run", capsys)
        # As if it had been killed while it waited for the batch.
        batches = Path(first["out"], "batches.jsonl")
        write_jsonl(batches, [line for line in read_jsonl(batches) if not line.get("closed")])
        for name in ("calls.jsonl", "results.jsonl"):
            batches.with_name(name).write_text("")
        write_matrix(server, provider, 'model = ["openai/y", "openai/x"]', "generate_batch = true")
        command("run", capsys)
        assert sum(server.sizes) == 2


@pytest.mark.parametrize(
    ("model", "change", "is_taken", "notice"),
    [
        ("gpt-6-luna", {"--model": "openai/other"}, True, "Taking the answers"),
        ("gpt-6-luna", {"--template": "{{gold}}={{response}}"}, True, "Taking the answers"),
        ("gpt-6-luna", {"--model": "openai/other", "--seed": "1"}, False, ""),
        ("gpt-6-luna", {}, False, "To grade the earlier ones, add --reuse runs/a."),
        ("checkpoint", {"--model": "openai/other"}, False, "the earlier ones, add --reuse runs/a."),
    ],
)
def test_a_second_command_finds_the_answers_where_that_is_sound(
    writer, provider, capsys, model, change, is_taken, notice
):
    writer.respond, provider.respond = never_the_same(), compares
    write_jsonl("rows.jsonl", ROWS)
    run = (
        f"run judge --base-url {provider.url} --dataset rows.jsonl --choices yes no "
        f"--generate openai/{model} --generate-base-url {writer.url} "
    )
    first = {"--model": "openai/j", "--template": "{{response}}={{gold}}", "-o": "runs/a"}
    for flags in (first, first | change | {"-o": "runs/b"}):
        assert main([*run.split(), *chain(*flags.items())]) == 0
    assert len(writer.bodies) == (2 if is_taken else 4)
    assert (answers_in("runs/a") == answers_in("runs/b")) == is_taken
    assert notice in capsys.readouterr().err


async def test_an_answer_that_never_began_or_breaks_the_template_is_that_items_fault(writer, judge):
    replies = {"2+2": completion("<think>Let me", "length"), "3+3": completion("")}
    writer.respond = lambda body: replies[user_text(body)]
    summary = await judge(
        generate="openai/w", generate_base_url=writer.url, template="{{ response.split()[0] }}=1"
    )
    assert (summary.counts.truncated, summary.counts.error) == (1, 1)
    assert "cut off: 1" in " ".join(summary.notes)


async def test_an_answer_that_never_began_stays_in_the_corrected_score(writer, judge):
    cut = completion("<think>Let me", "length")
    writer.respond = lambda body: cut if user_text(body) == "3+3" else "4"
    rows = [ROWS[n % 2] | {"id": n} for n in range(12)]
    labels = [{"id": n, "label": "no" if n % 2 else "yes"} for n in range(6)]
    summary = await judge(
        dataset=rows, labels=labels, generate="openai/w", generate_base_url=writer.url
    )
    assert summary.metrics["corrected_score"].value == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generate_temperature": 1}, "`generate_temperature` is for the model in `generate`"),
        ({"generate": "openai/w", "template": "{{ gold }}"}, "must show {{ response }}"),
        ({"generate": "openai/w", "responses": ROWS}, "not both"),
        ({"generate": "openai/w"}, "openai/w needs a key"),
        ({"generate": "openai/w", **ELSEWHERE, "price": "1,1", "max_cost": 1}, "--generate-price"),
        ({"generate": "openai/j", **ELSEWHERE, "batch": True}, "openai/j is at two addresses"),
    ],
)
async def test_options_that_cannot_work_cost_nothing(writer, provider, judge, options, message):
    options = {k: writer.url if k in ELSEWHERE else v for k, v in options.items()}
    with pytest.raises(InputError, match=message):
        await judge(**options)
    assert not provider.bodies


def test_answers_and_verdicts_go_by_batch_and_can_be_forecast_and_scored_again(capsys):
    write_jsonl("rows.jsonl", ROWS)
    with BatchProvider() as server:
        run = (
            f"run judge --model openai/j --base-url {server.url} --dataset rows.jsonl -o run "
            f"--generate openai/w --generate-base-url {server.url} --choices A B --batch "
            "--template {{response}}"
        )
        assert command(f"{run} --dry-run", capsys)["requests"] == 4
        summary = command(run, capsys)
        assert (summary["metrics"]["score"]["value"], sum(server.sizes)) == (1, 4)
    assert command("rescore run", capsys) == summary


async def test_a_real_server_answers_and_then_grades():
    url = need(os.environ.get("ENGINE_TEST_SERVER"), "set ENGINE_TEST_SERVER to a llama.cpp server")
    schema = {"properties": {"right": {"type": "boolean"}}, "required": ["right"]}
    judge = Judge(
        model="openai/local",
        base_url=url,
        max_tokens=24,
        generate="openai/local",
        generate_base_url=url,
        generate_temperature=0,
        generate_max_tokens=200,
        dataset=[{"prompt": "What is the capital of France?", "gold": "Paris"}],
        template="Does this answer say {{ gold }}? {{ response }}",
        schema={"type": "object", "additionalProperties": False, **schema},
    )
    async with Engine() as engine:
        assert (await engine.run(judge, "run")).counts.scored == 1
    assert "Paris" in read_jsonl("run/results.jsonl")[0]["detail"]["response"]
