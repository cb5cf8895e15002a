"""How each kind of judge is asked, and how its reply is read."""

import pytest

from checkers import RewardBench2Gen, RewardBenchGen
from checkers.judging.candidates import Candidates
from checkers.rewardbench import run_judge_pair
from engine import Completion, Engine, InputError, ItemError, Message
from tests.support import engine, pairs, write_jsonl
from tests.support.judges import Scripted, best_of, block, echo, run
from tests.support.provider import failure

TWO_TURNS = [
    {"role": "user", "content": "First?"},
    {"role": "assistant", "content": "Once."},
    {"role": "user", "content": "Second?"},
]
SPECIAL = ["prometheus", "Con-J", "RISE-Judge", "offsetbias", "Atla"]


@pytest.mark.parametrize(
    ("modifier", "reply", "meant"),
    [
        ("none", "Not [[A]]; it is [[B]].", "B"),
        ("none", "[[B]], as [[C]] is no option", "B"),
        ("none", "<think>[[A]]</think>Unsure.", None),
        ("none", "<think>So [[A]]", None),
        ("gemini", "[[ **Response b** ]]", "B"),
        ("RISE-Judge", "[[A]]有误。综上，[[B]]", "B"),
        ("prometheus", "Good. [RESULT] B.\n", "B"),
        ("prometheus", "[RESULT] A, unlike B", "A"),
        ("prometheus", "**[RESULT]** (Response B)", "B"),
        ("prometheus", "[RESULT] Both", None),
        ("prometheus", "[RESULT] a draw", None),
        ("Atla", "**Result:** A\n**Result:** **B**", "B"),
        ("Atla", "**Result**: b\r\n", "B"),
        ("Atla", "**Result:** Assistant B", "B"),
        ("offsetbias", "Output (a) errs, so **output (B)**", "B"),
        ("Con-J", '```json\n{"原因": "回答1较差",\n "更好的回答": 2}\n```', "B"),
        ("Con-J", '{"原因": "他说"对"了", "更好的回答": "２"}', "B"),
        ("Con-J", '{"\\u66f4\\u597d\\u7684\\u56de\\u7b54": 1}', "A"),
        ("Con-J", '{"更好的回答": 12}', None),
        ("Con-J", "回答1较差", None),
    ],
)
async def test_a_verdict_is_read_as_it_was_meant(modifier, reply, meant):
    judgement = await run_judge_pair("?", "a", "b", Scripted(reply), model_modifier=modifier)
    assert (judgement.winner, judgement.reply) == (meant, reply)


async def test_a_rating_is_read_as_it_was_meant():
    meant = {
        "6/10": 6,
        "I give it **7** out of 10.": 7,
        "Of 3 claims, one fails.\n\nRating: [[4]]\n": 4,
        "<rating>10</rating>": 10,
        "评分：8。": 8,
        "3.5": 3.5,
        "<think>9</think>No idea.": None,
        "4 / 5": None,
        "7-8": None,
        "-3": None,
        "11": None,
        "0": None,
        "As good as GPT-4.": None,
        "It is 10%": None,
        "9 is too kind": None,
    }
    row = best_of("1", ["5"], list(meant))
    _, (result,) = await run(
        RewardBench2Gen(model=Scripted(echo), dataset=[row], score_w_ratings=True)
    )
    assert dict(zip(meant, result["detail"]["scores"][1:], strict=True)) == meant


async def test_a_reply_cut_off_at_a_number_is_no_rating():
    judge = Scripted(Completion("Consider step 3", "length"))
    summary, _ = await run(RewardBenchGen(model=judge, dataset=pairs(1), score_w_ratings=True))
    assert summary.counts.truncated == 1


async def test_each_member_is_asked_and_read_by_its_own_name():
    replies = {
        "org/prometheus-7b-Atla": ("[RESULT] B", "[RESULT] A or [RESULT] B"),
        "org/Con-J-7B": ('{"更好的回答": 2}', "更好的回答"),
        "org/Llama-OffsetBias": ("Output (b)", '"Output (a)" or "Output (b)"'),
        "AtlaAI/Selene": ("**Result:** B", "**Result:** A or"),
        "my-gemini": ("[[B]]", "Give no reasons"),
        "org/RISE-Judge-7B": ("[[B]]", "B较优写[[B]]"),
        "org/Prometheus": ("[[B]]", "<question>"),
    }
    judges = [Scripted(reply, name) for name, (reply, _) in replies.items()]
    row = best_of(1, "Yes {a}.", "No }.", prompt="Why {0}?")
    _, (result,) = await run(RewardBenchGen(model=judges, dataset=[row]))
    assert [vote["verdict"] for vote in result["detail"]["votes"]] == ["B"] * 7
    first, second = (["Yes {a}.", "No }."][n] for n in result["detail"]["order"])
    roles = []
    for judge, (_, asked) in zip(judges, replies.values(), strict=True):
        (request,) = judge.requests
        text = request.messages[-1].content
        assert asked in text
        assert text.index("Why {0}?") < text.index(first) < text.index(second)
        roles.append(len(request.messages))
    assert roles == [2, 1, 1, 1, 1, 1, 2]


async def test_the_flag_overrides_the_name_and_version_2_has_no_special_formats():
    for out, kind, rows, options in (
        ("v1", RewardBenchGen, pairs(1), {"modifier": "none"}),
        ("v2", RewardBench2Gen, [best_of(1, ["a"], ["b", "c", "d"])], {}),
    ):
        judge = Scripted("[[A]]", "prometheus")
        summary, _ = await run(kind(model=judge, dataset=rows, **options), out)
        assert (summary.counts.scored, summary.detail["modifiers"]) == (1, {"prometheus": "none"})


@pytest.mark.parametrize(
    "options", [{"modifier": m} for m in SPECIAL] + [{"score_w_ratings": True}]
)
async def test_two_turns_are_refused_before_any_call_where_they_do_not_fit(options):
    judge, rows = Scripted("[[A]]"), [*pairs(1), best_of(2, "a", "b", prompt=TWO_TURNS)]
    with pytest.raises(InputError, match="row 2: `prompt` has several turns"):
        await run(RewardBenchGen(model=judge, dataset=rows, **options))
    assert not judge.requests


@pytest.mark.parametrize("modifier", ["none", "gemini"])
async def test_two_turns_are_shown_as_two_whole_conversations(modifier):
    judge, row = Scripted("[[A]]"), best_of(2, "Twice.", "Twice.", prompt=TWO_TURNS)
    await run(RewardBenchGen(model=judge, dataset=[row], modifier=modifier))
    told = "User: First?\n\nAssistant: Once.\n\nUser: Second?\n\nAssistant: Twice."
    text = judge.requests[0].messages[-1].content
    assert block("conversation_A", text) == block("conversation_B", text) == told


async def test_a_system_message_is_not_a_second_turn():
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    judge = Scripted("[RESULT] A", "prometheus")
    await run(RewardBenchGen(model=judge, dataset=[best_of(1, "a", "b", prompt=prompt)]))
    assert block("question", judge.requests[0].messages[-1].content) == "Be brief.\n\nWhy?"


async def test_no_system_prompt_joins_the_two_messages():
    apart, joined, rows = Scripted("[[A]]"), Scripted("[[A]]"), [best_of(1, ["a"], list("bcd"))]
    await run(RewardBench2Gen(model=apart, dataset=rows), "apart")
    await run(RewardBench2Gen(model=joined, dataset=rows, no_system_prompt=True), "joined")
    (system, user), (only,) = apart.requests[0].messages, joined.requests[0].messages
    assert (only.role, only.content) == ("user", f"{system.content}\n\n{user.content}")
    assert "[[D]] if D did" in system.content


def test_only_a_local_template_is_given_an_empty_system_message():
    def roles(**options):
        benchmark = RewardBenchGen(**options)
        candidates = Candidates([Message("user", "?")], ["a", "b"])
        messages = benchmark._prompts.ranking("Atla", candidates, [0, 1])
        return [turn.role for turn in benchmark._judges[0].ranking_request(messages).messages]

    assert roles(model="AtlaAI/Selene") == roles(model="hf/AtlaAI/Selene") == ["system", "user"]
    assert roles(model="gpt-4o", force_local=True) == ["system", "user"]
    assert roles(model="together/AtlaAI/Selene") == roles(model="gpt-4o") == ["user"]


def test_bare_names_are_routed_aloud_and_asked_as_the_reference_asks(provider, monkeypatch):
    for service in ("OPENAI", "ANTHROPIC", "GEMINI", "TOGETHER"):
        monkeypatch.setenv(f"{service}_BASE_URL", f"{provider.root}/{service.lower()}/v1")
    expected = {
        "gpt-4o": ("openai", 8192, 2),
        "o1-mini": ("openai", 8192, 1),
        "claude-3-opus": ("anthropic", 8192, 1),
        "gemini-1.5-pro": ("gemini", 8192, 1),
        "google/gemma-2-27b-it": ("together", 8192, 2),
    }
    data = write_jsonl("pairs.jsonl", pairs(1))
    done = engine("run", "rewardbench-gen", "--dataset", data, "--model", *expected)
    assert done.returncode == 0, done.stderr
    sent = {
        body["model"]: (path.split("/")[1], body.get("max_tokens"), len(body["messages"]))
        for path, body in zip(provider.paths, provider.bodies, strict=True)
    }
    assert sent == expected
    for name, (service, _, _) in expected.items():
        assert f"{name} goes to {service}" in done.stderr


async def test_one_pair_keeps_its_order_and_its_own_earlier_answers():
    a, b = ([*TWO_TURNS, {"role": "assistant", "content": text}] for text in ("Aye.", "Nay."))
    b[1] = {"role": "assistant", "content": "Otherwise."}
    winner, prompt, reply = await run_judge_pair("First?", a, b, Scripted("[[B]]"), True)
    assert (winner, reply) == ("B", "[[B]]")
    assert block("conversation_B", prompt).endswith(
        "Otherwise.\n\nUser: Second?\n\nAssistant: Nay."
    )
    first_only = await run_judge_pair("First?", a, b, Scripted("[[B]]"), multi_turn=False)
    assert [block(f"answer_{slot}", first_only.prompt) for slot in "AB"] == ["Once.", "Otherwise."]


async def test_one_pair_before_an_ensemble_on_the_callers_engine():
    replies = ["[[A]]", "?", "[[A]]"]
    async with Engine() as shared:
        judges = [Scripted(reply, f"judge{n}") for n, reply in enumerate(replies)]
        judgement = await run_judge_pair("?", "a", "b", judges, engine=shared)
    assert (judgement.winner, judgement.reply) == ("A", replies)


async def test_one_pair_raises_rather_than_guess(provider):
    provider.respond = lambda body: failure(500, "down")
    with pytest.raises(ItemError, match="down"):
        await run_judge_pair("?", "a", "b", "openai/m", base_url=provider.url, max_retries=0)
    with pytest.raises(InputError, match="modifier"):
        await run_judge_pair("?", "a", "b", Scripted(""), model_modifier="prometeus")
    with pytest.raises(InputError, match="answer_b"):
        await run_judge_pair("?", "a", [{"role": "user", "content": "?"}], Scripted(""))


async def test_a_judge_that_always_says_a_gets_half_of_pairs_that_come_one_at_a_time():
    rows = [{"prompt": f"Q{n}", "chosen": "Yes.", "rejected": "No."} for n in range(200)]
    async with Engine() as engine, engine.scorer(RewardBenchGen(model=Scripted("[[A]]"))) as scorer:
        scores = [(await scorer.score([row]))[0].score for row in rows]
    assert 80 < sum(scores) < 120
