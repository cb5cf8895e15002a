"""The same answer gets the same score however its reasoning arrives, and doubts get a note."""

import logging
from pathlib import Path

import anyio
import pytest

from checkers import Generate, IFEval, Judge
from engine import ChatBenchmark, Completion, Engine, InputError, Item, Message, Outcome, Scores
from tests.support import in_process, pairs, read_jsonl, write_jsonl
from tests.support.judging import judge, judge_command
from tests.support.provider import completion, user_text

FORMATS = [
    "<think>{thought}</think>\n\n{answer}",
    "{thought}\n</think>\n\n{answer}",
    "<thinking>{thought}</thinking>{answer}",
    "<thought>{thought}</thought>{answer}",
    "<reasoning>{thought}</reasoning>{answer}",
    "[THINK]{thought}[/THINK]{answer}",
    "◁think▷{thought}◁/think▷{answer}",
    "<seed:think>{thought}</seed:think>{answer}",
    "<longcat_think>{thought}</longcat_think>{answer}",
    "<|inner_prefix|>{thought}<|inner_suffix|>{answer}",
    "<unused94>thought\n{thought}<unused95>{answer}",
    "<think>{thought}</think><|begin_of_box|>{answer}<|end_of_box|>",
    "analysis{thought}assistantfinal{answer}",
    "<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>"
    "{answer}<|return|>",
    "<|channel>thought\n{thought}<channel|>{answer}",
    "<think>{thought}</think>\n<answer>\n{answer}\n</answer>",
    "<think>{thought}</think><response>{answer}</response>",
    "<|begin_of_thought|>{thought}<|end_of_thought|>\n"
    "<|begin_of_solution|>{answer}<|end_of_solution|>",
    "<|START_THINKING|>{thought}<|END_THINKING|><|START_RESPONSE|>{answer}<|END_RESPONSE|>",
    "Here are my reasoning steps:\n{thought}\n"
    "[BEGIN FINAL RESPONSE]\n{answer}\n[END FINAL RESPONSE]",
]
THOUGHT = "Plan it, then check it."


def no_commas(*prompts):
    instruction = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    return [{"key": key, "prompt": text, **instruction} for key, text in enumerate(prompts)]


async def ifeval(*, n_concurrent=8, out="run", **options):
    async with Engine(n_concurrent) as shared:
        return await shared.run(IFEval(**options), out)


def asking(provider):
    return {"model": "openai/m", "base_url": provider.url}


class Ask(ChatBenchmark, kw_only=True, frozen=True):
    async def items(self, data):
        async for row in data.rows(self.dataset, dict):
            yield Item(str(row.number), row.value["q"])

    async def evaluate(self, item, ports):
        reply = await ports.complete(self.request([Message("user", item.data)]))
        return Outcome(detail={"answer": reply.answer, "reasoning": reply.reasoning})

    def summarize(self, results):
        return Scores()


async def ask(provider, question="?"):
    benchmark = Ask(dataset=[{"q": question}], **asking(provider))
    async with Engine() as shared, shared.stream(benchmark) as results:
        return (await anext(results)).detail


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_answer_and_none_if_it_is_cut_off(form):
    text = form.format(thought=THOUGHT, answer="The sea is calm.")
    assert Completion(text).answer == "The sea is calm."
    if not form.startswith("{thought}"):
        assert Completion(text.partition("then")[0]).answer == ""


@pytest.mark.parametrize(
    "text",
    [
        "analysis of the sea shows calm",
        "  I think 1 < 2.\n",
        "<response><sea>calm</sea></response>",
        "<answer>4</answer> and <answer>5</answer>",
        "[[A]] <reasoning>It is longer.</reasoning>",
        "<reasoning>It is longer: [[A]]</reasoning>",
    ],
)
def test_a_plain_answer_is_left_as_it_is(text):
    assert Completion(text).answer == text


async def test_tags_that_the_prompt_asks_for_stay_in_the_answer(provider):
    provider.respond = lambda body: "<think>Hm.</think><answer>4</answer>"
    assert (await ask(provider, "Put it in <answer> tags."))["answer"] == "<answer>4</answer>"
    assert (await ask(provider))["answer"] == "4"


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "4", "reasoning": "Hm."},
        {"content": "4", "reasoning_content": "Hm."},
        {"content": "4", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"text": "4"}]},
        {"content": [{"type": "text", "text": "Hm.", "thought": True}, {"text": "4"}]},
    ],
)
async def test_reasoning_is_found_in_every_field(provider, fields):
    provider.respond = lambda body: {"choices": [{"message": fields}]}
    assert await ask(provider) == {"answer": "4", "reasoning": "Hm."}


@pytest.mark.parametrize("content", ["\n\n4", "<response>4</response>", "\n<answer>4</answer>"])
async def test_an_answer_after_a_field_of_reasoning_is_read_as_after_tags(provider, content):
    fields = {"content": content, "reasoning_content": "Hm."}
    provider.respond = lambda body: {"choices": [{"message": fields}]}
    assert (await ask(provider))["answer"] == Completion(f"Hm.</think>{content}").answer == "4"
    assert Completion(content, reasoning="Hm.").answer == "4"


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
async def test_a_tag_that_is_quoted_from_the_prompt_begins_no_reasoning(provider, thought):
    provider.respond = lambda body: f"{thought}It has a stray <think> tag."
    assert (await ask(provider, "Judge: <think> Hi."))["answer"] == "It has a stray <think> tag."
    assert (await ask(provider))["answer"] == ""
    provider.respond = lambda body: f"{thought}<think>It has"
    assert (await ask(provider, "Judge: <think> Hi."))["answer"] == ""


async def test_real_responses_score_the_same_in_every_format(shared_data):
    prompts = shared_data / "ifeval/input_data_2023-11.jsonl"
    rows = read_jsonl(shared_data / "ifeval/input_response_data_gpt4_20231107_145030.jsonl")
    wrapped = [
        {
            **row,
            "response": FORMATS[n % len(FORMATS)].format(thought=THOUGHT, answer=row["response"]),
        }
        for n, row in enumerate(rows)
    ]
    plain = await ifeval(dataset=prompts, responses=rows, out=None)
    thought = await ifeval(dataset=prompts, responses=wrapped, out=None)
    assert thought.metrics == plain.metrics
    assert not any("reasoning" in note for note in plain.notes)


@pytest.mark.parametrize("source", ["file", "model"])
async def test_an_unknown_marker_gets_a_note_and_naming_it_costs_nothing(provider, source):
    text = "<scratchpad>First, plan.</scratchpad>Calm."
    provider.respond = lambda body: text
    saved = {"responses": [{"key": 0, "response": text}]}
    options = {"dataset": no_commas("Go."), **(saved if source == "file" else asking(provider))}
    summary = await ifeval(**options)
    assert summary.metrics["prompt_strict"].value == 0
    assert any("--reasoning-end '</scratchpad>'" in note for note in summary.notes)
    for _ in range(2):
        summary = await ifeval(**options, reasoning_end="</scratchpad>")
        assert summary.metrics["prompt_strict"].value == 1
        assert not any("--reasoning-end" in note for note in summary.notes)
    assert len(read_jsonl("run/results.jsonl")) == 1
    assert len(provider.bodies) == (source == "model")
    with pytest.raises(InputError, match="cannot be blank"):
        await ifeval(**options, reasoning_end=" ")


async def answers(provider, *prompts, n_concurrent):
    """What `generate` takes for the answer in each reply."""
    rows = [{"id": n, "prompt": prompt} for n, prompt in enumerate(prompts)]
    await Engine(n_concurrent).run(Generate(dataset=rows, **asking(provider)), "run")
    return {
        each["id"]: each["detail"]["response"]
        for each in read_jsonl("run/results.jsonl")
        if each["detail"]
    }


@pytest.mark.parametrize("n_concurrent", [1, 8])
@pytest.mark.parametrize(("whole", "answer"), [("Hm.</think>Calm.", ""), ("Calm.", "I must so")])
@pytest.mark.virtual_time
async def test_a_cut_reply_is_reasoning_if_later_ones_show_that_the_template_opens_it(
    provider, n_concurrent, whole, answer
):
    async def respond(body):
        if user_text(body) == "Cut.":
            return completion("I must so", "length")
        await anyio.sleep(0.1)
        return whole

    provider.respond = respond
    found = await answers(provider, "Cut.", "Whole.", n_concurrent=n_concurrent)
    assert found == {"0": answer, "1": "Calm."}


async def test_cut_replies_that_came_before_the_evidence_are_read_again(provider):
    replies = ["Hm.</think>Calm."] * 2 + [completion("I must so", "length"), "Calm."]
    provider.respond = lambda body: replies.pop()
    assert (await answers(provider, "A.", "B.", "C.", "D.", n_concurrent=1))["1"] == ""


async def test_a_file_in_which_some_reasoning_never_ends_gets_a_note():
    texts = ["Hm.</think>Calm.", "Hm.</think>Calm.", "I must use no comma so", "<think>Hm"]
    saved = [{"key": key, "response": text} for key, text in enumerate(texts)]
    summary = await ifeval(dataset=no_commas("A.", "B.", "C.", "D."), responses=saved)
    assert summary.counts.truncated == 1
    assert any(note.startswith("1 response(s) lack the marker") for note in summary.notes)


async def test_an_answer_in_the_reasoning_field_points_to_the_servers_parser(provider):
    message = {"content": None, "reasoning_content": "Calm."}
    provider.respond = lambda body: {"choices": [{"message": message, "finish_reason": "stop"}]}
    summary = await ifeval(dataset=no_commas("Go."), **asking(provider))
    assert any("reasoning parser" in note for note in summary.notes)


@pytest.mark.parametrize(
    ("answered", "is_another"),
    [("gpt-5.5-2026-04-23", False), ("OpenAI/GPT-5.5", False), ("gpt-5.5-mini", True)],
)
async def test_the_model_that_answered_is_recorded_and_another_gets_a_note(
    provider, answered, is_another
):
    provider.respond = lambda body: completion("[[A]]", model=answered)
    for _ in range(2):
        summary = await judge(provider, pairs(2), "openai/gpt-5.5", "run")
        assert any(answered in note for note in summary.notes) == is_another
    assert read_jsonl("run/calls.jsonl")[0]["reply"]["model"] == answered
    assert answered in Path("run/run.json").read_text()


@pytest.mark.parametrize(
    ("prompts", "window", "is_cut"),
    [
        (["lorem ipsum " * 1500], 2050, True),
        (["海" * 9000, "海" * 20_000], 2050, True),
        (["lorem ipsum " * 1500, "lorem ipsum " * 500], 10**6, False),
        ([" " * 30_000], 2050, False),
    ],
)
async def test_prompts_that_a_server_cuts_are_errors(provider, prompts, window, is_cut):
    def respond(body):
        usage = {"prompt_tokens": min(len(user_text(body)) // 4, window), "completion_tokens": 5}
        return completion("[[A]]", usage=usage)

    provider.respond = respond
    rows = [{**row, "prompt": f"?{text}?"} for row, text in zip(pairs(2), prompts, strict=False)]
    summary = await judge(provider, rows)
    assert summary.counts.error == is_cut * len(rows)


@pytest.mark.parametrize(
    ("tokens", "words"), [(1000, (10, 3000)), (1000, (600, 900)), (600, (300, 3000))]
)
async def test_a_count_that_every_prompt_gets_is_no_sign_of_a_cut(provider, tokens, words):
    usage = {"prompt_tokens": tokens, "completion_tokens": 5}
    provider.respond = lambda body: completion("[[A]]", usage=usage)
    rows = [{**row, "prompt": "word " * words[row["id"] % 2]} for row in pairs(30)]
    summary = await judge(provider, rows, n_concurrent=1)
    assert summary.counts.scored == 30


async def test_cut_prompts_are_asked_for_again_once_the_window_is_larger(provider):
    def respond(body):
        usage = {"prompt_tokens": min(len(user_text(body)) // 4, window), "completion_tokens": 5}
        return completion("[[A]]", usage=usage)

    provider.respond, window = respond, 1000
    sizes = [100, 820, 300, 900, 1100, 500]
    rows = [{**row, "prompt": "word " * size} for row, size in zip(pairs(6), sizes, strict=True)]
    summary = await judge(provider, rows, out="run", n_concurrent=1)
    assert (summary.counts.scored, summary.counts.error) == (3, 3)
    window = 8000
    assert (await judge(provider, rows, out="run")).counts.scored == 6
    assert len(provider.bodies) == 6 + 3


@pytest.mark.parametrize(("finish", "advice"), [("length", "--max-tokens"), ("stop", "parser")])
def test_the_command_stops_early_when_most_replies_are_of_no_use(provider, finish, advice):
    provider.respond = lambda body: completion("", finish)
    write_jsonl("pairs.jsonl", pairs(100))
    command = judge_command(provider, "--n-concurrent", 4)
    done = in_process(*command)
    assert done.returncode == 3
    assert all(words in done.stderr for words in (advice, "--allow-truncated"))
    assert "Repeat the same" not in done.stderr
    assert len(read_jsonl("run/calls.jsonl")) == len(provider.bodies) < 30
    assert in_process(*command, "--allow-truncated").returncode == 3 * (finish == "stop")
    assert len(provider.bodies) == 100


def test_a_dry_run_does_not_warn_of_empty_replies(provider):
    write_jsonl("pairs.jsonl", pairs(40))
    done = in_process(*judge_command(provider, "--dry-run"))
    assert (done.returncode, "empty" in done.stderr) == (0, False)


@pytest.mark.parametrize(
    "text",
    [
        "*Thinking...*\n\n> Hm.\n\nCalm.",
        "## Thinking\n\nHm.\n\n## Final Response\n\nCalm.",
        '<details type="reasoning" done="true">Hm.</details>Calm.',
        "Hm.<|end|><|begin|>assistant<|content|>Calm.",
    ],
)
async def test_reasoning_in_an_unknown_form_gets_a_note(provider, text):
    provider.respond = lambda body: text
    summary = await ifeval(dataset=no_commas("Go."), **asking(provider))
    marker = "'<|content|>'" if "<|content|>" in text else "MARKER"
    assert any(f"--reasoning-end {marker}" in note for note in summary.notes)


async def test_the_library_warns_and_goes_on(provider, caplog):
    provider.respond = lambda body: completion("", "length")
    with caplog.at_level(logging.WARNING, "engine"):
        summary = await judge(provider, pairs(50))
    assert summary.counts.truncated == 50
    assert [note for note in summary.notes if "--max-tokens" in note] == caplog.messages
    assert len(caplog.messages) == 1


async def test_a_judge_is_shown_saved_responses_without_their_reasoning(provider, caplog):
    provider.respond = lambda body: "yes"
    options = {"template": "{{ response }}", "choices": ["yes", "no"], "verbatim": True}
    options |= {"dataset": [{"prompt": "Go."}], **asking(provider)}
    saved = [{"prompt": "Go.", "response": "<plan>Hm.</plan>Calm."}]
    async with Engine() as shared:
        for marker in (None, "</plan>"):
            await shared.run(Judge(responses=saved, reasoning_end=marker, **options))
    assert [user_text(body) for body in provider.bodies] == ["<plan>Hm.</plan>Calm.", "Calm."]
    assert ["--reasoning-end '</plan>'" in message for message in caplog.messages] == [True]
