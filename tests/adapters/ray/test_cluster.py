"""One real two-node cluster serves all of these. Nothing but loopback exists where it runs."""

import asyncio
import difflib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from adapters.ray.cluster import open_cluster
from checkers import RewardBenchGen
from engine import Engine, InputError
from tests.engine.running import test_dry_runs_and_rescoring as test_modes
from tests.engine.running.stopping.test_race import as_good_as_its_name
from tests.support import (
    ROOT,
    engine,
    every_way,
    pairs,
    read_jsonl,
    start_engine,
    wait_until,
    write_jsonl,
)
from tests.support.batches import BatchProvider
from tests.support.docker import containers_of, image, tapped
from tests.support.provider import Provider, completion, failure, longer_wins
from tests.support.reward_servers import RewardServer, vllm
from tests.support.sandboxes import KINDS, sandbox

KEY = "sk-a-key-that-no-log-may-hold"
PASSWORD = "a-password-in-the-command"
PANEL = ("openai/a", "openai/b", "openai/c")


def judging(cluster, provider, count, *more, models=("openai/judge",)):
    dataset = write_jsonl("pairs.jsonl", pairs(count))
    return [
        *("run", "rewardbench-gen", "--model", *models, "--base-url", provider.url),
        *("--dataset", dataset, "-o", "out", "--json", "--ray-address", cluster.address, *more),
    ]


def lines(name):
    path = Path("out", name)
    return path.read_bytes().count(b"\n") if path.exists() else 0


def untimed(path):
    records = ({**record, "finished_at": None, "at": None} for record in read_jsonl(path))
    return sorted(json.dumps(record, sort_keys=True) for record in records)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def held_while(is_held):
    async def respond(body):
        while is_held(body):
            await asyncio.sleep(0.01)
        return longer_wins(body)

    return respond


def workers(cluster):
    return {actor["pid"] for actor in cluster.actors() if actor["state"] == "ALIVE"}


def callers_of(provider):
    """The processes that have a connection to it."""
    listing = subprocess.check_output(["ss", "-tnp", "dst", provider.root[7:]], text=True)
    return set(map(int, re.findall(r"pid=(\d+)", listing)))


def script(cluster, *arguments, path=""):
    command = [sys.executable, Path(__file__).with_name("embedded.py"), cluster.address, *arguments]
    env = {**os.environ, "PYTHONPATH": f"{ROOT}:{path}"}
    ran = subprocess.run(command, capture_output=True, text=True, timeout=170, env=env)
    assert (ran.returncode, ran.stderr) == (0, ""), ran.stderr
    return json.loads(ran.stdout)


SWEEP = """
[providers.mine]
base_url = "{url}"
api_key_env = "MY_KEY"
n_concurrent = 3

[[run]]
benchmark = "rewardbench-gen"
model = ["mine/a", "mine/b", "mine/c"]
dataset = "pairs.jsonl"
price = "1,2"

[[run]]
benchmark = "rewardbench"
model = "baseline/length"
dataset = "pairs.jsonl"

[[run]]
benchmark = "ifeval"
model = "mine/a"
dataset = "prompts.jsonl"
samples = 2

[[run]]
benchmark = "judge"
model = "mine/a"
dataset = "pairs.jsonl"
template = "rubric.j2"
choices = ["A", "B"]
votes = 3
"""


def test_a_sweep_leaves_the_same_files_as_on_one_machine(cluster, provider, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    provider.delay = 0.002
    write_jsonl("pairs.jsonl", pairs(40))
    rules = ["punctuation:no_comma", "change_case:english_lowercase"]
    prompts = [
        {"key": n, "prompt": f"Say {n}.", "instruction_id_list": [rules[n % 2]], "kwargs": [{}]}
        for n in range(10)
    ]
    write_jsonl("prompts.jsonl", prompts)
    Path("rubric.j2").write_text("Is this right? {{ chosen }}")
    Path("engine.toml").write_text(SWEEP.format(url=provider.url))

    assert engine("run", "-o", "here").returncode == 0
    sent_here = len(provider.bodies)
    ran = engine("run", "-o", "there", "--ray-address", cluster.address)

    assert ran.returncode == 0, ran.stderr
    assert len(provider.bodies) == 2 * sent_here
    assert provider.most_in_flight <= 3
    assert {headers["authorization"] for headers in provider.headers} == {f"Bearer {KEY}"}
    assert files_in("there") == files_in("here")
    runs = list(Path("here").iterdir())
    assert len(runs) == 4
    for here in runs:
        there = Path("there", here.name)
        for name in ("results.jsonl", "calls.jsonl"):
            assert untimed(there / name) == untimed(here / name) != []
        for name in ("summary.json", "items.jsonl"):
            assert (there / name).read_bytes() == (here / name).read_bytes()
        ours, theirs = (json.loads((run / "run.json").read_bytes()) for run in (here, there))
        assert theirs | {"started_at": 0} == ours | {"started_at": 0}


def test_a_refused_key_stops_the_run_and_reaches_no_log(cluster, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider.respond = lambda body: failure(401, f"{KEY} is not a key")
    provider.url += f"?token={PASSWORD}"

    ran = engine(*judging(cluster, provider, 500, "--n-concurrent", 4))

    assert ran.returncode == 3
    assert "the key was refused" in ran.stderr
    assert provider.headers[0]["authorization"] == f"Bearer {KEY}"
    assert len(provider.bodies) <= 8
    logs = [path for path in (cluster.folder / "ray/session_latest").rglob("*") if path.is_file()]
    written = b"".join(path.read_bytes() for path in logs) + ran.stderr.encode()
    assert b"adapters.ray.worker" in written
    assert KEY.encode() not in written
    assert PASSWORD.encode() not in written


@pytest.mark.parametrize("rate", [("--rpm", 12_000), ("--tpm", 12_000 * 110)], ids=["rpm", "tpm"])
def test_slots_and_rates_hold_across_the_cluster(cluster, provider, rate):
    release = threading.Event()
    provider.respond = held_while(lambda body: not release.is_set())
    limits = ("--n-concurrent", 5, "--max-tokens", 10, *rate)
    with start_engine(*judging(cluster, provider, 500, *limits)) as process:
        wait_until(lambda: len(workers(cluster)) == 2 and provider.in_flight >= 5)
        both = workers(cluster)
        release.set()
        wait_until(lambda: callers_of(provider) == both)
        process.communicate()

    assert process.returncode == 0
    assert provider.most_in_flight == 5
    paced = provider.times[5:]
    assert len(paced) / (paced[-1] - paced[0]) < 200 * 1.2  # load can only make it slower


def test_the_budget_holds_and_is_reserved_before_each_request(cluster, provider):
    journal, unreserved = Path("out/reservations.jsonl").resolve(), []

    def respond(body):
        reserved = sum(line["dollars"] > 0 for line in read_jsonl(journal))
        unreserved.append(len(provider.bodies) - reserved)
        return longer_wins(body)

    provider.respond = respond
    money = ("--price", "1000,1000", "--max-tokens", 10, "--max-cost", 5)
    ran = engine(*judging(cluster, provider, 200, *money))

    assert ran.returncode == 3
    assert "the budget of $5 is reached" in ran.stderr
    assert max(unreserved) <= 0
    summary = json.loads(ran.stdout)
    worst_case = max(line["dollars"] for line in read_jsonl(journal))
    assert 5 - worst_case <= summary["usage"]["cost"] <= 5
    assert summary["counts"]["scored"] == len(provider.bodies)


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_waits_for_calls_in_flight_and_scores_them(cluster, provider, sign):
    release = threading.Event()
    provider.respond = held_while(lambda body: not release.is_set())
    with start_engine(*judging(cluster, provider, 100, "--n-concurrent", 6)) as process:
        wait_until(lambda: provider.in_flight == 6)
        process.send_signal(sign)
        assert any("Waiting up to" in line for line in process.stderr)
        release.set()
        process.communicate()

    assert process.returncode == 128 + sign
    assert len(provider.bodies) == lines("calls.jsonl") == lines("results.jsonl") == 6


def test_a_killed_driver_leaves_nothing_and_its_calls_are_replayed(cluster, provider):
    provider.respond = held_while(lambda body: body["model"] == "c")
    command = judging(cluster, provider, 10, models=PANEL)
    with start_engine(*command) as process:
        wait_until(lambda: lines("calls.jsonl") == 20 and provider.in_flight == 10)
        process.kill()
    wait_until(lambda: not (cluster.actors() or provider.in_flight))
    provider.respond = longer_wins

    assert engine(*command).returncode == 0
    assert Counter(body["model"] for body in provider.bodies) == {"a": 10, "b": 10, "c": 20}


def test_the_callers_own_objects_stay_with_it_and_a_deadly_item_fails_alone(cluster):
    own, errors = script(cluster, "own_objects,deadly")
    assert own == {"calls": 20, "statuses": ["scored"] * 20}
    assert errors.pop("5") == "three Ray workers were lost while they had this item"
    assert list(errors.values()) == [None] * 5


def cutting(file, keep):
    """The patch that cuts a file of the task's project short, or deletes it."""
    whole = (ROOT / "tests/checkers/featurebench/image/project" / file).read_text().splitlines(True)
    after = f"b/{file}" if keep else "/dev/null"
    return "".join(difflib.unified_diff(whole, whole[:keep], f"a/{file}", after))


def feature_tasks(count, **settings):
    task = {
        "repo": "example/ledger",
        "image_name": image("TASK"),
        "patch": cutting("src/ledger/shares.py", keep=-1),
        "test_patch": cutting("tests/test_shares.py", keep=0),
        "FAIL_TO_PASS": ["tests/test_shares.py"],
        "repo_settings": settings,
    }
    rows = [{"instance_id": f"ledger.{number}.lv1", **task} for number in range(count)]
    dataset = write_jsonl("tasks.jsonl", rows)
    return ["run", "featurebench", "-p", "gold", "--dataset", dataset, "--network", "no"]


def test_containers_give_the_same_verdicts_and_their_files_come_back(cluster):
    command = feature_tasks(1)
    with start_engine(*command, "-o", "here") as here:
        there = engine(*command, "-o", "there", "--ray-address", "auto")
        here.communicate()

    assert (here.returncode, there.returncode) == (0, 0), there.stderr
    assert [result["score"] for result in read_jsonl("there/results.jsonl")] == [1]
    assert untimed("there/results.jsonl") == untimed("here/results.jsonl")
    assert files_in("there") == files_in("here")
    patch = "eval_outputs/ledger.0.lv1/attempt-1/patch.diff"
    assert Path("there", patch).read_text() == Path("here", patch).read_text() != ""


def test_a_killed_driver_leaves_no_container(cluster):
    command = feature_tasks(2, test_cmd="sleep 600; true")
    with start_engine(*command, "--n-concurrent", 1, "--ray-address", cluster.address) as process:
        wait_until(lambda: len(workers(cluster)) == 2)
        owners = workers(cluster)
        wait_until(lambda: any(map(containers_of, owners)))
        assert sum(len(containers_of(owner)) for owner in owners) == 1
        process.kill()
    wait_until(lambda: not cluster.actors())
    assert not any(map(containers_of, owners))


PLUGIN = """
from contextlib import asynccontextmanager
from engine.api.models import Completion

class Where:
    in_hand = 2

    def __init__(self, gpus):
        self.gpus = gpus

    async def complete(self, request):
        return Completion(",".join(self.gpus))

def open_chat(spec):
    @asynccontextmanager
    async def serving(lease):
        async with lease as gpus:
            yield Where(gpus)

    return serving(spec.gpus.lease(1 if spec.gpus.ids else 0))
"""


def install_a_model_that_names_its_gpus(folder):
    (record := folder / "where-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: where\nVersion: 1\n")
    points = "[async_eval_engine.chat_models]\nwhere = where:open_chat\n"
    (record / "entry_points.txt").write_text(points)
    (folder / "where.py").write_text(PLUGIN)
    return folder


def test_work_goes_where_its_image_and_gpus_are(cluster, tmp_path):
    """A third node has two GPUs, in name only, and sees the base image under another name."""
    plugins = install_a_model_that_names_its_gpus(tmp_path / "plugins")
    base = image("BASE")
    tasks = [[base, 2], [base, 3], *[["only-there:1", 0]] * 3]
    with tapped() as tap:
        tap.rewrite = (b"only-there:1", base.encode())
        env = {"DOCKER_HOST": tap.url, "PYTHONPATH": str(plugins)}
        third = cluster.add_node(env, num_cpus=1, num_gpus=2, resources={"docker": 1})
        try:
            placed, replicas = script(cluster, "placed,replicas", json.dumps(tasks), path=plugins)
        finally:
            cluster.kill_node(third)

    assert placed[2:] == [{"node": third, "gpus": []}] * 3
    assert placed[0] == {"node": third, "gpus": ["0", "1"]}
    assert placed[1] == "needs 3 GPU(s), and no Docker host in the cluster has so many"
    assert replicas == ["0", "1"]


@pytest.mark.parametrize("address", ["local", "", "ray://127.0.0.1:10001", "127.0.0.1"])
def test_no_address_starts_a_cluster(cluster, address):
    with pytest.raises(InputError, match="HOST:PORT that `ray start --head` printed"):
        open_cluster(address)


def test_auto_does_not_take_an_order_to_start_one_from_the_environment(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(InputError, match="cannot be 'local'"):
        open_cluster("auto")


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(
        InputError, match=re.escape('ray is not installed: run pip install ".[ray]"')
    ):
        open_cluster("127.0.0.1:6379")


def test_a_cluster_that_is_down_stops_only_a_run_that_has_work(cluster, provider):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        *local, _, _ = judging(cluster, provider, 3)
        down = [*local, "--ray-address", f"127.0.0.1:{unused.getsockname()[1]}"]
        refused = engine(*down)
        assert refused.returncode == 3
        assert "cannot join the Ray cluster" in refused.stderr
        assert [engine(*each).returncode for each in ([*down, "--dry-run"], local, down)] == [0] * 3


def test_a_quota_that_one_worker_is_told_of_holds_back_all(cluster, provider):
    used_up = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1s"}
    provider.respond = lambda body: web.json_response(completion("[[A]]"), headers=used_up)
    assert engine(*judging(cluster, provider, 2, "--n-concurrent", 1)).returncode == 0
    assert provider.times[1] - provider.times[0] > 0.5  # load can only make it longer


def test_batches_stay_on_the_driver(cluster, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with BatchProvider() as provider:
        ran = engine(*judging(cluster, provider, 3, "--batch"))
    assert (ran.returncode, provider.sizes) == (0, [3])
    assert "this run stays on this machine" in ran.stderr


def test_every_benchmark_gives_the_results_of_one_machine(cluster, provider):
    """FeatureBench is left to the tests above, as it needs a Docker host."""
    test_modes.lay_out_data("code")
    provider.respond, tables = test_modes.respond, []
    for name in test_modes.COMMANDS.keys() - {"featurebench"}:
        options = test_modes.options_of(test_modes.words(name, provider.url))
        keys = {"benchmark": name, "out": name, **options}
        tables += ["[[run]]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    Path("engine.toml").write_text("\n".join(tables))
    for where in (["-o", "here"], ["-o", "there", "--ray-address", cluster.address]):
        ran = engine("run", *where)
        assert ran.returncode == 0, ran.stderr
    for run in Path("here").iterdir():
        here, there = (read_jsonl(f"{root}/{run.name}/results.jsonl") for root in ("here", "there"))
        assert test_modes.outcomes(there) == test_modes.outcomes(here)


@pytest.mark.parametrize("name", every_way.ROWS)
def test_the_same_rows_give_the_requests_and_results_of_one_machine(cluster, provider, name):
    provider.respond, found = every_way.respond, []
    write_jsonl("rows.jsonl", every_way.ROWS[name])
    command = ["run", name, "--dataset", "rows.jsonl", *every_way.flags(name, provider)]
    for out, *where in (["here"], ["there", "--ray-address", cluster.address]):
        assert engine(*command, "--out", out, *where).returncode == 0
        results = every_way.outcomes(read_jsonl(f"{out}/results.jsonl"))
        found.append((every_way.sent(provider), results))
    assert found[0] == found[1]


def test_workers_call_a_reward_model_on_a_server(cluster):
    with RewardServer("/classify", vllm) as server:
        finished = engine(
            *("run", "rewardbench", "--model", "rm", "--base-url", server.url, "--json"),
            *("--dataset", write_jsonl("pairs.jsonl", pairs(8)), "--ray-address", cluster.address),
        )
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["metrics"]["accuracy"]["value"] == 1
    assert len(server.bodies) == 16


def test_workers_reach_each_replica_and_a_fault_keeps_its_reach(cluster, provider):
    def respond(body):
        if "Question 7?" in str(body):
            return failure(429, "Request too large: Limit 30000, Requested 41000.")
        return longer_wins(body)

    with Provider(respond) as second, Provider(lambda body: failure(503)) as failing:
        provider.respond = respond
        urls = ["--base-url", provider.url, second.url, failing.url]
        ended = engine(*judging(cluster, provider, 100, *urls, "--accept-refused"))
    summary = json.loads(ended.stdout)
    assert (ended.returncode, summary["counts"]["scored"], summary["refused"]) == (0, 99, 1)
    assert min(len(provider.bodies), len(second.bodies)) >= 20


async def test_a_race_of_panels_with_lazy_votes_decides_as_on_one_machine(cluster, provider):
    provider.respond = as_good_as_its_name
    options = {"dataset": pairs(200), "base_url": provider.url, "lazy_votes": True}
    cells = {
        name: RewardBenchGen(model=[f"openai/p{skill + n}" for n in range(3)], **options)
        for name, skill in (("good", 90), ("bad", 30))
    }
    async with Engine() as shared:
        expected = await shared.race(cells, "here")
    async with Engine(ray_address=cluster.address) as shared:
        assert await shared.race(cells, "there") == expected
    assert expected["bad"].decision.by == "good" and len(provider.bodies) < 500


@pytest.mark.parametrize("kind", KINDS)
def test_code_is_run_in_each_nodes_warm_sandboxes(cluster, kind):
    task = {"prompt": "Double it.", "tests": ["assert double(2) == 4"]}
    rows = [{**task, "response": f"def double(n): return n * {n % 4}"} for n in range(8)]
    flags = [word for name, value in sandbox(kind).items() for word in (f"--{name}", value)]
    flags += ["--dataset", write_jsonl("rows.jsonl", rows), "--ray-address", cluster.address]
    ran = engine("run", "code", *flags, "--json")
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["metrics"]["pass@1"]["value"] == 0.25


def test_answers_are_checked_within_their_limits_on_the_workers(cluster):
    responses = [r"\boxed{\sqrt{x^0 + 3}}", r"\boxed{9^{9^{9^{9^{9}}}}}", "3"]
    write_jsonl("rows.jsonl", [{"prompt": r, "answer": 2, "response": r} for r in responses])
    Path("rules.py").write_text("def short(response): return len(response) < 2")
    for words in (["math", "--time-limit", 2], ["check", "--function", "rules.py:short"]):
        flags = ["--dataset", "rows.jsonl", "--ray-address", cluster.address, "--out", words[0]]
        ran = engine("run", *words, *flags)
        assert ran.returncode == 0, ran.stderr
        assert sorted(r["score"] for r in read_jsonl(f"{words[0]}/results.jsonl")) == [0, 0, 1]
