"""`engine serve`, as a process of its own."""

import asyncio
import json
import re
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from runpy import run_path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request

from engine import InputError, RewardFunction, RunStopped
from engine.cli.main import main
from engine.rewards import openrlhf, requests
from tests.support import ROOT, read_jsonl, start_engine, wait_until
from tests.support.provider import failure

CONFIG = """
{top}
[rewards.helpful]
benchmark = "judge"
model = "openai/m"
base_url = "{url}"
template = "{{{{ prompt }}}}|{{{{ response }}}}|"
scale = [0, 10]
price = "0,1000"
max_tokens = 10
out = "run"

[rewards.rules]
benchmark = "ifeval"

[rewards.length]
benchmark = "rewardbench"
model = "baseline/length"

[rewards.both]
weights = {{helpful = 1, rules = 0.5}}
"""


class Served:
    def __init__(self, process, root):
        self.process, self.root = process, root
        self.http = httpx.Client(base_url=root, timeout=60)
        self.url = f"{root}/rewards/helpful"

    def ask(self, *responses, **settings):
        rows = [{"prompt": "Q", "response": response} for response in responses]
        return self.http.post(self.url, json={"rows": rows}, **settings)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def refuses_connections(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.http.base_url.port)) != 0


@contextmanager
def serving(provider, *flags, top=""):
    Path("engine.toml").write_text(CONFIG.format(top=top, url=provider.url))
    with start_engine("serve", "--port", 0, *flags) as process:
        try:
            said = process.stderr.readline()
            assert said.startswith("Serving"), said + process.stderr.read()
            served = Served(process, re.search(r"http://[\d.:]+", said)[0])
            with served.http:
                yield served
        finally:
            process.kill()


def test_callers_share_the_limits_and_pay_once(provider):
    faults = [failure(429)]
    usual, provider.delay = provider.respond, 0.02
    provider.respond = lambda body: faults.pop() if faults else usual(body)
    with serving(provider, top="n_concurrent = 3") as served, ThreadPoolExecutor(12) as ranks:
        replies = list(ranks.map(lambda n: served.ask(str(n % 10)).json(), range(40)))
        assert [reply["rewards"] for reply in replies] == [[n % 10 / 10] for n in range(40)]
        assert sum(not reply["results"][0].get("resumed") for reply in replies) == 10
        assert (len(provider.bodies), provider.most_in_flight <= 3) == (11, True)

        expected = {"calls": 10, "retries": 1, "throttled": 1, "cost_dollars": 0.1, "rows": 40}
        found = {name: served.metric(f"engine_{name}_total", reward="helpful") for name in expected}
        assert found == pytest.approx(expected)
        assert served.metric("engine_request_latency_seconds_count") == 40
        assert served.http.get("/health").json() == {"status": "ok"}

        with RewardFunction(served.url) as reward:
            texts = ["3", "fail", *["4"] * 600]
            assert reward(["Q"] * 602, texts) == [0.3, None, *[0.4] * 600]
            assert reward.__name__ == "helpful"
        with RewardFunction(served.url, deadline=1) as reward:
            assert reward(["Q", "Q"], ["hang", "3"])[0] is None
        with RewardFunction(f"{served.root}/rewards/rules") as reward:
            assert reward(["Q"], ["Yes."], instruction_id_list=[["punctuation:no_comma"]]) == [1]
            with pytest.raises(InputError, match="row 1: missing the field `instruction_id_list`"):
                reward(["Q"], ["Yes."])
        with pytest.raises(InputError, match="did you mean `helpful`"):
            RewardFunction(f"{served.root}/rewards/helpfull")(["Q"], ["1"])


def test_a_mix_is_served_and_its_parts_are_logged(provider):
    logged, rules = {}, [["punctuation:no_comma"], None, ["punctuation:no_comma"]]
    with serving(provider) as served:
        with RewardFunction(f"{served.root}/rewards/both") as reward:
            texts, log = ["4", "6", "fail"], logged.__setitem__
            found = reward(["Q"] * 3, texts, instruction_id_list=rules, log_metric=log)
        assert (found, logged["rewards/both/helpful/mean"]) == ([0.9, 0.6, None], 0.5)
        assert served.metric("engine_reward_sum", reward="both", part="rules") == 2
        parts = {"far": served.url, "also": f"{served.root}/rewards/rules"}
        with RewardFunction(parts, weights={"also": 0.5}) as reward:
            assert reward(["Q"] * 3, texts, instruction_id_list=rules) == found

        for levels in (101, 980, 100_000):
            body = '{"rows": [{"response": "1", "x": %s}]}' % ("[" * levels + "]" * levels)
            refused = served.http.post(served.url, content=body)
            assert (refused.status_code, "limit of 100 levels" in refused.text) == (400, True)


def test_calls_that_miss_their_deadline_finish_and_are_charged_what_they_cost(provider):
    async def held(body):
        while not released.is_set():
            await asyncio.sleep(0.01)
        return "Rating: [[5]]"

    released, provider.respond = threading.Event(), held
    with serving(provider, top="max_cost = 10_000") as served:
        with RewardFunction(served.url, deadline=0.3) as reward:
            for step in range(3):
                released.clear()
                assert reward([f"Step {step}"] * 64, list(map(str, range(64)))) == [None] * 64
                released.set()
                wait_until(lambda: served.metric("engine_calls_in_flight") == 0)
        assert served.metric("engine_calls_total") == len(provider.bodies) > 3
        assert served.ask("1").json()["rewards"] == [0.5]
    reserved = sum(line["dollars"] for line in read_jsonl("run/reservations.jsonl"))
    assert reserved == pytest.approx(0)


def test_a_trainers_first_call_waits_for_a_server_that_is_restarting(provider, monkeypatch, caplog):
    monkeypatch.setattr("engine.rewards.client._FIRST_CONTACT", 0.1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    reward = RewardFunction(f"http://127.0.0.1:{port}/rewards/helpful")
    with ThreadPoolExecutor(1) as rank, reward:
        first = rank.submit(reward, ["Q"], ["7"])
        wait_until(lambda: "waiting for `engine serve`" in caplog.text)
        with serving(provider, "--port", port):
            assert first.result() == [0.7]


def test_what_is_past_a_limit_or_not_in_the_file_is_refused(provider):
    with serving(provider, "--max-body", 2000, "--max-queue", 3) as served:
        post = served.http.post
        row = {"prompt": "Q", "response": "1", "model": "openai/other", "template": "{{ 1 }}"}
        assert post(served.url, json={"rows": [row]}).json()["rewards"] == [0.1]
        assert provider.bodies[0]["model"] == "m"
        for body in ('{"rows": [], "model": "x"}', "{", "[]", '{"rows": [1]}', '{"rows": [{}]}'):
            assert post(served.url, content=body).status_code == 400, body
        assert served.ask("1" * 2000).status_code == 413
        assert post(served.url, content=iter([b" " * 1500] * 2)).status_code == 413
        assert served.ask(*"1234").status_code == 413
        assert served.ask("1", headers={"origin": "https://example.com"}).status_code == 401

        body = json.dumps({"rows": [{"prompt": prompt, "response": "hang"} for prompt in "abc"]})
        with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as client:
            head = f"POST /rewards/helpful HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}"
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_until(lambda: provider.in_flight == 3)
            refused = served.ask("2")
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        wait_until(lambda: served.ask("2").status_code == 200)  # the client left, and its rows too
        assert served.ask("2").json()["rewards"] == [0.2]

        with RewardFunction(served.url) as reward:
            texts = [*"1234567", "8" * 2000, "half \ud83d"]
            assert reward(["Q"] * 9, texts) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, None, None]
        with RewardFunction(f"{served.root}/rewards/rules") as reward:
            rules = [*[["punctuation:no_comma"]] * 4, ["no_such_rule"]]
            with pytest.raises(InputError, match="row 5"):
                reward(["Q"] * 5, ["A"] * 5, instruction_id_list=rules)


def test_a_client_that_sends_all_before_it_reads_is_told_why_it_was_refused(provider):
    post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with serving(provider, "--max-body", 2000) as served:
        for url, status, why in (
            (served.url, 413, "--max-body"),
            (f"{served.url}x", 404, "did you mean"),
        ):
            with pytest.raises(urllib.error.HTTPError) as refused:
                post(url, b" " * 2**24)
            with refused.value as reply:
                assert (reply.status, why in json.load(reply)["error"]) == (status, True)

        with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as client:
            client.sendall(b"POST /rewards/helpful HTTP/1.1\r\ncontent-length: 2001\r\n\r\n")
            assert client.recv(4096).startswith(b"HTTP/1.1 413")  # before any of the body
        assert served.metric("engine_requests_total", reward="helpful", status="413") == 2


async def test_a_body_that_stalls_is_refused_and_gives_back_its_room(monkeypatch):
    monkeypatch.setattr(requests, "_SECONDS_FOR_A_BODY", 0)
    held, messages = requests.Capacity(100, "bytes"), asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": b"{", "more_body": True})
    body = requests.Body(Request({"type": "http", "headers": []}, messages.get), 10, held)
    with body:
        with pytest.raises(InputError, match="did not arrive"):
            await body.read()
        assert held.used == 1
    assert held.used == 0


def test_sigterm_drains_and_a_restart_keeps_the_results_and_the_budget(provider):
    async def held(body):
        while not released.is_set():
            await asyncio.sleep(0.01)
        return "Rating: [[5]]"

    released, provider.respond = threading.Event(), held
    with serving(provider, top="max_cost = 0.015") as served, ThreadPoolExecutor(1) as rank:
        reply = rank.submit(served.ask, "a")
        wait_until(lambda: provider.in_flight)
        served.process.send_signal(signal.SIGTERM)
        wait_until(served.refuses_connections)
        released.set()
        assert (reply.result().json()["rewards"], served.process.wait()) == ([0.5], 0)
    assert main(["show", "run"]) == 0
    with serving(provider, top="max_cost = 0.015") as served, RewardFunction(served.url) as reward:
        assert reward(["Q"], ["a"]) == [0.5]
        with pytest.raises(RunStopped, match="budget"):
            reward(["Q"], ["b"])
        assert served.http.get("/health").json() == {"status": "budget reached"}
    assert len(provider.bodies) == 1


@pytest.mark.parametrize("drain", [0, 600], ids=["the time is up", "a second signal"])
def test_a_request_that_outlasts_the_drain_is_told_to_come_again(provider, drain):
    with serving(provider, "--drain", drain) as served, ThreadPoolExecutor(1) as rank:
        reply = rank.submit(served.ask, "hang")
        wait_until(lambda: provider.in_flight)
        served.process.send_signal(signal.SIGTERM)
        if drain:
            wait_until(served.refuses_connections)
            served.process.send_signal(signal.SIGTERM)
        assert (reply.result().json()["problem"], served.process.wait()) == ("busy", 0)
        assert "Traceback" not in served.process.stderr.read()


def test_a_token_guards_all_but_health_and_openrlhf_can_send_it(provider, monkeypatch):
    monkeypatch.setenv("ENGINE_SERVE_TOKEN", "s3cret")
    with serving(provider) as served:
        assert served.ask("1").status_code == served.http.get("/metrics").status_code == 401
        assert served.ask("1", headers={"authorization": "Bearer s3cre"}).status_code == 401
        assert served.http.get("/health").status_code == 200
        assert RewardFunction(served.url)(["Q"], ["1"]) == [0.1]

        def ask(*responses, query=""):
            queries = [f"Q{response}<|im_end|>" for response in responses]
            body = {"query": queries, "prompts": ["Q"] * len(queries), "labels": None}
            address = served.url.replace("//", "//trainer:s3cret@") + "/openrlhf" + query
            return served.http.post(address, json=body)

        assert ask("7").json() == {"rewards": 0.7, "scores": 0.7, "extra_logs": {"unscored": 0}}
        assert (ask("fail").status_code, ask("7", query="?on_failure=x").status_code) == (502, 400)
        assert ask("8", query="?on_failure=0&deadline=0").status_code == 400
        assert ask("7", "fail", query="?on_failure=-1").json()["rewards"] == [0.7, -1]

        monkeypatch.setenv("REWARD_URL", served.url)
        compute_score = run_path(ROOT / "examples/training/verl_reward.py")["compute_score"]
        info = {"prompt": "Q", "ground_truth": "gold", "data_source": "set", "completions": 4}
        found = [asyncio.run(compute_score("set", s, "gold", info)) for s in ("7", "fail")]
        assert found == [{"score": 0.7, "unscored": 0}, {"score": 0, "unscored": 1}]

        monkeypatch.setenv("ENGINE_SERVE_TOKEN", "wrong")
        with pytest.raises(RunStopped, match="ENGINE_SERVE_TOKEN"):
            RewardFunction(served.url)(["Q"], ["1"])


def test_an_address_that_never_answered_raises():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/rewards/a"
        with pytest.raises(RunStopped, match="is `engine serve` running"):
            RewardFunction(url, deadline=0.5)(["Q"], ["1"])


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "at least one reward"),
        ("[rewards.a]\nbenchmark = 'ifeval'\ndataset = 'x'", [], "leave out `dataset`"),
        ("[rewards.a]\nbenchmark = 'ifeval'\nlanguag = 'ru'", [], "did you mean `language`"),
        ("[rewards.a]\nbenchmark = 'judge'\nmodel = 'openai/m'", [], "[rewards.a]: `template`"),
        ("[rewards.a]\nweights = {a = 1, b = 2}", [], "[rewards.a]: `weights`: unknown reward"),
        ("[rewards.'a/b']\nbenchmark = 'ifeval'", [], "named with letters"),
        ("[rewards.a]\nbenchmark = 'ifeval'", ["--host", "0.0.0.0"], "set ENGINE_SERVE_TOKEN"),
    ],
)
def test_a_mistake_is_refused_at_the_start(text, flags, message, capsys, monkeypatch):
    monkeypatch.delenv("ENGINE_SERVE_TOKEN", raising=False)
    monkeypatch.setattr("engine.cli.serve.show_notices", lambda: None)
    Path("engine.toml").write_text(text)
    assert main(["serve", "--port", "0", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "turn", "end", "answerer"),
    [
        ("", "<|im_start|>{}\n", "<|im_end|>\n", "assistant"),
        (
            "<|begin_of_text|>",
            "<|start_header_id|>{}<|end_header_id|>\n\n",
            "<|eot_id|>",
            "assistant",
        ),
        ("<bos>", "<start_of_turn>{}\n", "<end_of_turn>\n", "model"),
    ],
)
def test_openrlhfs_query_is_taken_apart(start, turn, end, answerer):
    prompt = f"{start}{turn.format('user')}Hi?{end}{turn.format(answerer)}"
    request = openrlhf.Request([f"{prompt}Hello.\n{end}</s>"], [prompt], ['{"topic": "cats"}'])
    [row] = request.rows()
    assert row["prompt"] == [{"role": "user", "content": "Hi?"}]
    assert (row["response"], row["topic"]) == ("Hello.\n", "cats")


@pytest.mark.parametrize("start", ["cats, at length.", "<pad><pad>Tell me of cats, at length."])
def test_openrlhfs_query_may_have_a_cut_or_padded_prompt(start):
    end = "<|im_end|>\n<|im_start|>assistant\n"
    row = openrlhf._row(1, f"{start}{end}Hello.", f"Tell me of cats, at length.{end}", None)
    assert row["response"] == "Hello."
