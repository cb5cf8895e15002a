"""`RewardFunction` in the trainer's process."""

import asyncio
import gc
import json
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path

import pytest

from checkers import IFEval, Judge, RewardBench
from engine import Completion, Engine, InputError, RewardFunction, RunStopped, gather
from engine.cli.main import main
from engine.core import resources_of
from engine.rewards.job import Reward
from tests.support import read_jsonl, wait_until
from tests.support.provider import completion, failure, user_text

RULES = {
    "instruction_id_list": [["punctuation:no_comma", "change_case:english_lowercase"]],
    "kwargs": [[{}, {}]],
}


@pytest.fixture
def judge(provider):
    options = {"model": "openai/m", "base_url": provider.url, "scale": (0, 10)}
    return partial(Judge, template="{{ prompt }}|{{ response }}|", **options)


def ask(reward, *responses, **columns):
    return reward(prompts=["Q"] * len(responses), completions=list(responses), **columns)


def test_rewards_come_in_order_and_a_failure_is_none_with_a_log_line(judge, caplog):
    with RewardFunction(judge()) as reward:
        assert ask(reward, "7", "fail", "0", "no idea", None, "10") == [0.7, None, 0, None, None, 1]
    [line] = caplog.messages
    assert line.startswith("judge: no reward for 3 of 6 rows")
    assert "unreadable" in line


@pytest.mark.parametrize("kind", ["judge", "ifeval", "rewardbench"])
def test_no_response_can_end_the_training(judge, provider, kind):
    provider.respond = lambda body: "Rating: [[5]]"
    source = {
        "judge": judge(),
        "ifeval": IFEval(),
        "rewardbench": RewardBench(model="baseline/length"),
    }
    called = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {}}]}
    readable = ["", " ", "\0{{ x }}", '[{"role": "user"', "Human: a\n\nAssistant: b", [called]]
    unreadable = ["half \ud83d", [], [{"role": "assistant", "content": [{"type": "image"}]}]]
    columns = {name: values * 9 for name, values in RULES.items()}
    with RewardFunction(source[kind], out="run") as reward:
        found = ask(reward, *readable, *unreadable, **columns)
    assert [each is None for each in found] == [False] * 6 + [True] * 3


def test_identical_rows_are_paid_once_but_a_failure_is_tried_again(judge, provider):
    provider.delay = 0.02
    with RewardFunction(judge()) as reward, ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda _: ask(reward, "1", "2", "1"), range(16)))
        assert found == [[0.1, 0.2, 0.1]] * 16
        assert len(provider.bodies) == 2
        ask(reward, "fail"), ask(reward, "fail")
        assert len(provider.bodies) == 4


def test_it_takes_what_trl_passes(judge, provider):
    logged = []
    with RewardFunction(judge(template="{{ topic }}|{{ response }}|"), name="helpful") as reward:
        found = ask(
            reward,
            "4",
            "fail",
            topic=("cats", "dogs"),
            completion_ids=[[1], [2]],
            trainer_state=object(),
            log_extra=print,
            log_metric=lambda *metric: logged.append(metric),
        )
    assert (found, reward.__name__) == ([0.4, None], "helpful")
    assert sorted(user_text(body)[:4] for body in provider.bodies) == ["cats", "dogs"]
    assert logged == [("rewards/helpful/unscored", 0.5)]


def test_a_column_called_response_does_not_replace_the_completion(judge, provider):
    with RewardFunction(judge(template="{{ dataset_response }}|{{ response }}|")) as reward:
        assert ask(reward, "3", response=["gold"]) == [0.3]
    assert user_text(provider.bodies[0]).startswith("gold|3|")


def test_the_deadline_spares_the_rows_that_are_done(judge, provider, caplog):
    with RewardFunction(judge()) as reward:
        ask(reward, "5")
        reward._deadline = 0.3
        assert ask(reward, "hang", "5") == [None, 0.5]
        wait_until(lambda: provider.in_flight == 0)
    assert "deadline of 0.3 s" in caplog.text


@pytest.mark.virtual_time
async def test_callers_that_give_up_at_any_moment_spoil_no_others_rows():
    class Slow:
        async def complete(self, request):
            await asyncio.sleep(draw.choice(moments))
            paid.append(number := int(request.messages[0].content.partition("\n")[0]))
            return Completion(f"Rating: {number}")

    async def rank():
        for _ in range(30):
            numbers, deadline = draw.sample(range(1000), 3), draw.choice([*moments, None])
            rows = await job.read([{"response": str(n)} for n in numbers])
            rewards, _ = await job.rewards_of(rows, deadline)
            for number, reward in zip(numbers, rewards, strict=True):
                assert reward == number / 1000 or (deadline and reward is None)

    draw, moments, paid = random.Random(0), [0.001, 0.002, 0.004, 0.006], []
    judge = Judge(model=Slow(), template="{{ response }}", scale=(0, 1000))
    async with Engine(32) as engine, (job := Reward(judge, resources_of(engine), Path("run"))).job:
        await gather(rank() for _ in range(20))
    scored = [each for each in read_jsonl("run/results.jsonl") if each["status"] == "scored"]
    listed = [each["id"] for each in read_jsonl("run/items.jsonl")]
    assert len(paid) == len(set(paid)) == len(scored) > 500
    assert len(listed) == len(set(listed)) > len(scored)


def test_a_bad_key_raises_and_a_mended_one_works(judge, provider):
    rate, provider.respond = (
        provider.respond,
        lambda body: failure(401, "Incorrect API key provided"),
    )
    with RewardFunction(judge()) as reward:
        with pytest.raises(RunStopped, match="Incorrect API key"):
            ask(reward, "1", "2")
        provider.respond = rate
        assert ask(reward, "1", "2") == [0.1, 0.2]


def test_an_outage_is_a_failure_but_an_address_that_never_answered_raises(judge, provider, caplog):
    rate, provider.respond = provider.respond, lambda body: failure(503)
    with RewardFunction(judge(wait_for_server=0)) as reward:
        with pytest.raises(RunStopped):
            ask(reward, *"0123456789")
        down, provider.respond = provider.respond, rate
        assert ask(reward, "1") == [0.1]
        provider.respond = down
        assert ask(reward, *"123456789") == [0.1, *[None] * 8]
        provider.respond = rate
        assert ask(reward, "2") == [0.2]
    assert "503" in caplog.text


def test_messages_are_shown_as_text_unless_the_template_takes_them_apart(judge, provider):
    prompt = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    answer = [{"role": "assistant", "content": "5"}]
    for template in (
        "{{ prompt }}|{{ response }}|",
        "{{ prompt[-1].content }}|{{ response|trim }}|",
    ):
        with RewardFunction(judge(template=template)) as reward:
            assert reward([prompt], [answer]) == [0.5]
    shown = [user_text(body).split("|")[0] for body in provider.bodies]
    assert shown == ["System: S\n\nUser: U", "U"]


def test_a_checklists_score_can_be_negative(judge, provider):
    provider.respond = lambda body: f"Verdict: {'yes' if 'rude' in user_text(body) else 'no'}"
    criteria = [{"criterion": "Is right", "points": 4}, {"criterion": "Is rude", "points": -2}]
    with RewardFunction(judge(template=None, scale=None, checklist="rubric")) as reward:
        assert ask(reward, "Go away.", rubric=[criteria]) == [-0.5]


@pytest.mark.parametrize("out", [None, "run"])
def test_a_row_that_comes_again_pays_only_for_its_missing_calls(judge, provider, out):
    criteria = [{"criterion": text, "points": 1} for text in ("Is right", "Is kind", "Is terse")]
    provider.respond = lambda body: failure(400) if "terse" in user_text(body) else "Verdict: yes"
    with RewardFunction(judge(template=None, scale=None, checklist="rubric"), out=out) as reward:
        assert ask(reward, "A", rubric=[criteria]) == ask(reward, "A", rubric=[criteria]) == [None]
        provider.respond = lambda body: "Verdict: no"
        assert ask(reward, "A", rubric=[criteria]) == [pytest.approx(2 / 3)]
    assert len(provider.bodies) == 3 + 1 + 1


def test_a_folder_is_resumed_under_other_options_as_a_runs_is(judge, provider):
    def respond(body):
        is_cut = 10 in (body.get("max_tokens"), body.get("max_completion_tokens"))
        return completion("Hm", "length") if is_cut else "Rating: [[2]] END Rating: [[8]]"

    def restarted(**options):
        with RewardFunction(judge(**options), out="run") as reward:
            return ask(reward, "A"), len(provider.bodies)

    provider.respond = respond
    assert restarted(max_tokens=10) == ([None], 1)
    assert restarted(max_tokens=99) == ([None], 2)
    assert restarted(max_tokens=99, reasoning_end="END") == ([0.8], 2)
    assert json.loads(Path("run/summary.json").read_bytes())["counts"]["planned"] == 1
    with pytest.raises(InputError, match="`extra_body`"):
        restarted(max_tokens=99, extra_body={"top_k": 1})


@pytest.mark.filterwarnings("ignore:.*use of fork")  # a trainer's data loader forks all the same
def test_a_forked_process_does_not_keep_the_folder_locked(judge):
    with RewardFunction(judge(), out="run") as reward:
        ask(reward, "1")
        loader = multiprocessing.get_context("fork").Process(target=signal.pause)
        loader.start()
        try:
            reward.close()
            assert ask(reward, "2") == [0.2]
        finally:
            loader.kill()
            loader.join()


KILLED = """
import os, signal
from checkers import IFEval
from engine import RewardFunction

reward = RewardFunction(IFEval(), out="run")
reward(["Q"], ["A"], instruction_id_list=[["punctuation:no_comma"]])
if not os.fork():
    print(os.getpid(), flush=True)
    signal.pause()
signal.pause()
"""


def test_a_killed_trainers_child_does_not_keep_the_folder_locked():
    with subprocess.Popen([sys.executable, "-Wignore", "-c", KILLED], stdout=-1) as trainer:
        child = int(trainer.stdout.readline())
        trainer.kill()
    try:
        with RewardFunction(IFEval(), out="run") as reward:
            assert ask(reward, "all is well here", **RULES) == [1]
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_budget_lasts_as_long_as_the_object(judge, provider):
    reward, paid = RewardFunction(judge(price=(0, 10000), max_cost=0.55, max_tokens=10)), []
    for epoch in range(4):
        with reward, suppress(RunStopped):
            reward([f"Epoch {epoch}"] * 2, ["1", "2"])
        paid.append(len(provider.bodies))
    assert paid == [2, 4, 5, 5]


@pytest.mark.virtual_time
@pytest.mark.parametrize(("rows", "criteria"), [(2598, 1), (65, 40)])
async def test_one_row_is_served_in_its_turn_beside_a_long_queue(rows, criteria):
    class Slow:
        async def complete(self, request):
            await asyncio.sleep(1)
            return Completion("Verdict: yes")

    async def seconds_for(count, criteria):
        rubric = [{"criterion": f"Is {n}", "points": 1} for n in range(criteria)]
        rows = [{"prompt": "Q", "response": f"{count} {n}", "rubric": rubric} for n in range(count)]
        began = asyncio.get_running_loop().time()
        rewards, _ = await job.rewards_of(await job.read(rows), None)
        assert rewards == [1] * count
        return asyncio.get_running_loop().time() - began

    judge = Judge(model=Slow(), checklist="rubric")
    async with Engine() as engine, (job := Reward(judge, resources_of(engine))).job:
        many = asyncio.create_task(seconds_for(rows, criteria))
        await asyncio.sleep(2.5)
        assert await seconds_for(1, 1) < 5
        assert await many < 45


def test_a_row_that_is_nested_too_deep_is_refused_unless_the_policy_did_it():
    deep = reduce(lambda inner, _: [inner], range(980), [])
    with RewardFunction(IFEval()) as reward:
        with pytest.raises(InputError, match="row 1: is nested over the limit of 100 levels"):
            ask(reward, "fine", **RULES, extra=[deep])
        assert ask(reward, [{"role": "assistant", "tool_calls": deep}], **RULES) == [None]


def test_a_spent_budget_raises_and_stays_spent_in_a_folder(judge, provider):
    capped = judge(price=(0, 10000), max_cost=0.55, max_tokens=10)
    with RewardFunction(capped, out="run") as reward, pytest.raises(RunStopped, match="budget"):
        ask(reward, *map(str, range(10)))
    paid = len(provider.bodies)
    assert paid == 5
    with RewardFunction(capped, out="run") as reward, pytest.raises(RunStopped, match="budget"):
        ask(reward, "10")
    assert len(provider.bodies) == paid


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda make: RewardFunction("Skywork/Reward"), "RewardBench"),
        (lambda make: RewardFunction(make(), deadline=0), "deadline"),
        (lambda make: RewardFunction(make(), n_concurrent=0), "n_concurrent"),
        (lambda make: ask(RewardFunction(make(dataset="rows.csv")), "1"), "leave out `dataset`"),
        (lambda make: ask(RewardFunction(make(batch=True)), "1"), "batch"),
        (lambda make: ask(RewardFunction(make()), "1", "2", topic=["a"]), "`topic` has 1 value"),
        (lambda make: ask(RewardFunction(make(template="{{ gold }}")), "1"), "row 1.*gold"),
        (lambda make: RewardFunction(make())(prompts="Q", completions="1"), "are lists"),
    ],
)
def test_a_mistake_raises_before_any_call(judge, provider, call, message):
    with pytest.raises(InputError, match=message):
        call(judge)
    assert not provider.bodies


def test_it_works_inside_and_across_event_loops(judge, provider):
    async def step(response):
        return ask(reward, "1"), await reward.acall(prompts=["Q"], completions=[response])

    async def abandon():
        call = asyncio.ensure_future(reward.acall(prompts=["Q"], completions=["hang"]))
        while not provider.in_flight:
            await asyncio.sleep(0.01)
        call.cancel()

    with RewardFunction(judge()) as reward:
        assert [asyncio.run(step(n)) for n in "23"] == [([0.1], [0.2]), ([0.1], [0.3])]
        asyncio.run(abandon())
        wait_until(lambda: provider.in_flight == 0)


def test_one_that_is_in_use_can_be_sent_to_a_spawned_process(judge):
    with RewardFunction(judge(), name="mine") as reward:
        ask(reward, "1")
        assert pickle.loads(pickle.dumps(reward)).__name__ == "mine"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            assert process.submit(reward, ["Q"], ["6"]).result() == [0.6]


def test_its_thread_starts_late_and_ends_with_it(judge):
    def threads():
        return {each for each in threading.enumerate() if each.name == "engine-reward"}

    before = threads()
    reward = RewardFunction(judge())
    assert threads() <= before
    ask(reward, "1")
    [own] = threads() - before
    del reward
    gc.collect()
    assert not own.is_alive()


def test_the_folder_is_a_run_that_can_be_read_while_it_is_open(judge, provider, capsys):
    with RewardFunction(judge(), out="run") as reward:
        ask(reward, "2", "fail", "2", id=["a", "b", "a"])
        wait_until(Path("run/summary.json").exists)
    provider.respond = lambda body: "Rating: [[8]]"
    with RewardFunction(judge(), out="run") as reward:
        assert ask(reward, "2", "fail", id=["a", "b"]) == [0.2, 0.8]
    assert len(provider.bodies) == 3
    summary = json.loads(Path("run/summary.json").read_bytes())
    assert (summary["counts"]["scored"], summary["counts"]["planned"]) == (2, 2)
    assert summary["metrics"]["score"]["value"] == pytest.approx(0.5)
    first = min(item["id"] for item in read_jsonl("run/items.jsonl"))
    assert main(["show", "run", "--id", first]) == main(["report", "run"]) == 0
    assert "Rating: [[2]]" in capsys.readouterr().out


class TestIfeval:
    def test_the_reward_is_the_share_of_instructions_followed(self):
        texts = ["all is well here", "well, all is well here", "Well, no.", "", "<think>hmm"]
        columns = {name: values * 5 for name, values in RULES.items()}
        with RewardFunction(IFEval(), out="run") as reward:
            assert ask(reward, *texts, **columns) == [1, 0.5, 0, 0, 0]
        assert json.loads(Path("run/summary.json").read_bytes())["counts"]["planned"] == 5

    def test_reasoning_that_the_chat_template_began_earns_nothing_until_it_ends(self):
        rule = ["punctuation:no_comma"]

        def step(*texts, lengths=None):
            return reward(
                [[{"role": "user", "content": "Q"}]] * len(texts),
                [[{"role": "assistant", "content": text}] for text in texts],
                completion_ids=lengths and [[0] * length for length in lengths],
                instruction_id_list=[rule] * len(texts),
            )

        with RewardFunction(IFEval()) as reward:
            assert reward(["Q\nAssistant: <think>\n"], ["first"], instruction_id_list=[rule]) == [0]
            assert step("first i plan", "and then", lengths=[9, 9]) == [1, 1]
            assert step("Well, hm.</think>yes", "first i plan", "and then") == [1, 0, 0]
            assert step("first i plan", "and then", lengths=[9, 9]) == [0, 0]
            assert step("<think>Hm</think>yes", "no need to think") == [1, 1]
            assert step("a stray </think> yes", *"abcde", lengths=[9, *[1] * 5]) == [1] * 6

    def test_a_folder_that_keeps_no_inputs_has_no_response(self):
        with RewardFunction(IFEval(keep_inputs=False), out="run") as reward:
            assert ask(reward, "Private words", **RULES) == [0.5]
        assert not any(b"Private" in file.read_bytes() for file in Path("run").iterdir())

    def test_conversations_are_read_and_rows_of_other_tasks_are_left_alone(self):
        with RewardFunction(IFEval()) as reward:
            found = reward(
                prompts=[[{"role": "user", "content": "Be brief."}]] * 2,
                completions=[[{"role": "assistant", "content": "Fine then."}]] * 2,
                instruction_id_list=[*RULES["instruction_id_list"], None],
                kwargs=[[{"num_words": None}, {"num_words": None}], None],
            )
        assert found == [0.5, None]

    @pytest.mark.anyio
    async def test_a_run_scores_rows_that_hold_their_own_response(self):
        row = {"prompt": "Q", "instruction_id_list": ["punctuation:no_comma"]}
        rows = [{**row, "response": "Yes."}, {**row, "response": "Well, yes."}]
        summary = await Engine().run(IFEval(dataset=rows))
        assert next(iter(summary.metrics.values())).value == 0.5
        with pytest.raises(InputError, match="row 1 has no `response`"):
            await Engine().run(IFEval(dataset=[row]))


def test_a_reward_model_gives_its_raw_score_for_the_whole_conversation():
    class Model:
        async def score(self, messages):
            seen.append([(message.role, message.content) for message in messages])
            return -2.5

    seen = []
    prompt = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    with RewardFunction(RewardBench(model=Model())) as reward:
        assert reward([prompt], ["A"], chosen=["x"], rejected=["y"]) == [-2.5]
    assert seen == [[("system", "S"), ("user", "U"), ("assistant", "A")]]
