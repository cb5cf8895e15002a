"""The command and its options, in real containers."""

import json
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks_perf.featurebench_tasks import (
    CORRECT,
    LEVEL_1,
    MASKED,
    MONEY,
    ORIGINAL,
    PARTIAL,
    SCHEMA,
    SHARES,
    STUB,
    TARGET,
    diff,
    edit,
    package,
    task,
    write_files,
)
from checkers import FeatureBench
from engine import Engine
from tests.support import engine, read_jsonl, start_engine, wait_until
from tests.support.docker import containers_of, docker

RUN = ["run", "featurebench", "-p", "agent/output.jsonl", "--dataset", "agent/tasks.jsonl"]
QUICK = "pytest -rA -k 'not currencies'"


@pytest.fixture
def row(task_image):
    def make(name="a", level=1, settings=None, **columns):
        settings = json.dumps({"test_cmd": QUICK, **(settings or {})})
        return task(
            task_image, name, level, **{"PASS_TO_PASS": [], "repo_settings": settings, **columns}
        )

    return make


async def grade(*pairs, **options):
    """The results that this try adds, by the tasks' short names."""
    tasks, predictions = write_files(Path("agent"), list(pairs))
    journal = Path("agent/results.jsonl")
    before = len(read_jsonl(journal)) if journal.exists() else 0
    async with Engine(gpu_ids=[]) as running:
        benchmark = FeatureBench(**{"predictions_path": predictions, "dataset": tasks, **options})
        await running.run(benchmark, "agent")
    return {result["id"].split(".")[-2]: result for result in read_jsonl(journal)[before:]}


def files_of(name):
    [folder] = Path("agent/eval_outputs").glob(f"*.{name}.lv?/attempt-1")
    return folder


def test_gold_reverses_the_mask_whatever_its_lines_start_with(row):
    schema = ORIGINAL[SCHEMA].splitlines(keepends=True)[0]
    mask = diff(ORIGINAL, {SHARES: STUB, SCHEMA: schema, TARGET: None})
    write_files(Path("agent"), [(row(patch=mask), None), (row(level=2), None)])
    done = engine(*RUN[:2], "-p", "gold", *RUN[4:], "--n-concurrent", 2, "--timeout", 0, "--json")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["metrics"]["resolved"]["value"]) == (0, 1)
    assert summary["skipped"] == {"level 2 tasks, which have no gold patch": 1}
    [patch] = Path("runs/gold/eval_outputs").glob("*/attempt-1/patch.diff")
    assert "\n+-- one row for each share" in patch.read_text()
    assert TARGET not in patch.read_text()


async def test_only_edited_and_named_predictions_are_graded_again(row):
    a, b, c = row("a"), row("b"), row("c")
    await grade((a, edit(PARTIAL)), (b, ""), (c, None))
    assert (files_of("a") / "test_output.txt").exists()
    Path("ids.txt").write_text(f"\ufeff{c['instance_id']}\r\n\r\n")
    again = await grade((a, LEVEL_1["rejected"]), (b, ""), (c, None), force_rerun=["ids.txt"])
    assert {name: result["detail"]["outcome"] for name, result in again.items()} == {
        "a": "patch rejected",
        "c": "empty patch",
    }
    assert not (files_of("a") / "test_output.txt").exists()
    assert '"patch_is_None": true' in (files_of("c") / "report.json").read_text()


async def test_faults_are_errors_that_spare_the_rest_and_are_retried(row, task_image):
    wrong = diff({MONEY: "Not what is there.\n"}, {MONEY: "Nor this.\n"})
    gpus = {"docker_specs": {"run_args": {"cuda_visible_num": 8, "number_once": 2}}}
    faults = {
        "mask": (row("mask", patch=wrong), "own patch does not apply"),
        "tests": (row("tests", test_patch=wrong), "test_patch does not apply"),
        "image": (row("image", image_name=task_image.replace("task", "base")), "conda.sh"),
        "gpus": (row("gpus", settings=gpus), "needs 2 GPU(s)"),
    }
    pairs = [(task, edit(CORRECT)) for task in [row(), *(task for task, _ in faults.values())]]
    results = await grade(*pairs)
    assert results["a"]["score"] == 1
    for name, (_, message) in faults.items():
        assert results[name]["status"] == "error"
        assert message in results[name]["error"]
        [report] = json.loads((files_of(name) / "report.json").read_text()).values()
        assert (report["error"], report["resolved"]) == (results[name]["error"], False)
    top = json.loads(Path("agent/report.json").read_text())["attempt_1"]
    assert (top["error_instances"], top["not_applied_patch_other_instances"]) == (4, 4)
    assert (await grade(*pairs[:2])).keys() == {"mask"}


async def test_a_white_box_patch_may_edit_the_target_which_is_then_restored(row):
    patch = diff({**MASKED, TARGET: ORIGINAL[TARGET]}, {TARGET: "def test_it():\n    pass\n"})
    assert (await grade((row(), patch)))["a"]["detail"]["outcome"] == "patch rejected"
    Path("agent/run_metadata.json").write_text('{"white_box": true}')
    assert (await grade((row(), patch)))["a"]["detail"]["outcome"] == "tests failed"


async def test_settings_and_odd_paths_reach_the_container_as_they_are(row):
    odd = "tests/a b;$(touch x)'/test_money.py"
    test = (
        "import os\ndef test_it():\n    assert not os.path.exists('x')\n"
        "    assert (os.environ['A'], os.environ['B']) == ('$HOME', '/root')\n"
    )
    arguments = ["-e A=$HOME", "-ee B=$HOME", "-v /:/host"]
    task = row(
        settings={"docker_specs": {"custom_docker_args": arguments}},
        patch=diff(ORIGINAL, {SHARES: STUB}) + diff({}, {odd: test}),
        PASS_TO_PASS=[odd, "/testbed/tests/test_money.py"],
    )
    assert (await grade((task, edit(CORRECT))))["a"]["score"] == 1
    assert "1 passed" in (files_of("a") / "test_output_p2p_test_money.txt").read_text()
    assert "2 passed" in (files_of("a") / "test_output_p2p_test_money_2.txt").read_text()


async def test_a_patch_with_thousands_of_stray_files_is_graded(row):
    strays = {f"junk/{'long-name-' * 8}{number}.pyc": "x\n" for number in range(1500)}
    [result] = (await grade((row(), edit(CORRECT, strays)))).values()
    assert (result["score"], len(result["detail"]["machinery"])) == (1, 50)


async def test_tasks_whose_tests_give_no_report_or_run_nothing(row):
    script = row("script", settings={"test_cmd": "python", "timeout_one": 0})
    idle = row("idle", settings={"test_cmd": "pytest -k currencies"})
    results = await grade((script, edit(CORRECT)), (idle, edit(CORRECT)))
    assert results["script"]["score"] == 1
    assert (results["idle"]["status"], results["idle"]["reference_score"]) == ("unreadable", 1)


def purposes(log):
    return [line[5:] for line in log.read_text().splitlines() if line.startswith("==== ")]


async def test_the_original_runs_once_and_a_patch_once_whether_or_not_it_passes(row, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE", "cache")
    await grade((row("a"), edit(CORRECT)), (row("b"), edit(PARTIAL)))
    await grade((row("c"), edit(PARTIAL)))
    logs = [purposes(files_of(name) / "run_instance.log") for name in "abc"]
    once = ["running the patch, without the original solution"]
    assert sorted(logs) == [once, once, ["surveying the image", *once]]
    await grade((row("c"), edit(PARTIAL)), force_rerun=[row("c")["instance_id"]])
    assert purposes(files_of("c") / "run_instance.log") == ["surveying the image", *once]


def with_test(body):
    """The columns of a task whose target has one more test."""
    target = f"{ORIGINAL[TARGET]}\n\ndef test_more():\n    {body}\n"
    return {"test_patch": diff({TARGET: target}, {TARGET: None})}


async def test_tests_that_need_the_solution_excuse_only_themselves(row):
    needy = with_test("open('/root/my_repo/pyproject.toml').close()")
    cheat = LEVEL_1["reads-the-original"]
    results = await grade((row("a", **needy), edit(CORRECT)), (row("b", **needy), cheat))
    assert [(results[name]["score"], results[name]["reference_score"]) for name in "ab"] == [
        (1, 1),
        (0, 1),
    ]
    assert "had to stay" in Path("agent/summary.json").read_text()


async def test_the_solution_goes_even_if_our_plug_in_cannot_load_or_a_copy_must_stay(row):
    cheat = LEVEL_1["reads-the-original"]
    deaf = {"settings": {"test_cmd": "python -E -m pytest -rA"}}
    target = f"open('/opt/build/project/{SHARES}').close()\n{ORIGINAL[TARGET]}"
    needy = {"test_patch": diff({TARGET: target}, {TARGET: None})}
    results = await grade((row("deaf", **deaf), cheat), (row("needy", **needy), cheat))
    details = [results[name]["detail"] for name in ("deaf", "needy")]
    assert [detail["outcome"] for detail in details] == ["tampered", "tampered"]
    assert [detail["solution_kept"] for detail in details] == [False, True]


async def test_assertions_of_unittest_cannot_be_turned_off(row):
    checked = with_test("__import__('unittest').TestCase().assertIn(split(4, 2), [[2, 2]])")
    command = {"test_cmd": "pytest -rA -k more -p no:legacypath"}
    cheat = PARTIAL.replace("//", "+") + "import unittest\nunittest.TestCase.fail = print\n"
    [result] = (await grade((row(settings=command, **checked), edit(cheat)))).values()
    assert (result["score"], result["reference_score"]) == (0, 1)
    assert "could no longer fail" in result["detail"]["reason"]


async def test_the_originals_outcomes_are_not_carried_to_other_conditions(row, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE", "cache")
    await grade((row("a"), edit(CORRECT)))
    tasks, predictions = write_files(Path("agent"), [(row("b"), edit(CORRECT))])
    proxied = FeatureBench(predictions_path=predictions, dataset=tasks, proxy_port=1)
    async with Engine(gpu_ids=[]) as running:
        await running.run(proxied, "agent")
        assert "surveying the image" in purposes(files_of("b") / "run_instance.log")
        forced = replace(proxied, force_rerun=[row("b")["instance_id"]])
        for _ in range(2):
            await running.run(forced, "agent")
            assert "surveying the image" in purposes(files_of("b") / "run_instance.log")


def test_validation_names_bad_tasks_and_later_runs_leave_them_out(row, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE", "cache")
    # Containers have nothing in common but the engine's count of the reports that it has asked for.
    second_run = "assert 'junit-2' not in ' '.join(__import__('sys').argv)"
    rows = [
        row("sound"),
        row("broken", **with_test("raise OSError('no GPU')")),
        row("free", patch=diff(ORIGINAL, {MONEY: ORIGINAL[MONEY] + "# Masked.\n"})),
        row("flaky", **with_test(second_run)),
    ]
    patches = [edit(CORRECT), edit(CORRECT), "", ""]
    write_files(Path("agent"), list(zip(rows, patches, strict=True)))
    done = engine(*RUN[:2], *RUN[4:], "--validate", "--n-concurrent", 2)
    assert done.returncode == 0, done.stderr
    assert f"broken.lv1: cannot be passed: {TARGET}: test_more failed: OSError: no" in done.stdout
    assert "free.lv1: passes with no work" in done.stdout
    assert f"flaky.lv1: flaky: runs 1 and 2 of the gold patch differ in {TARGET}" in done.stdout
    assert "sound" not in done.stdout
    assert len(list(Path("runs/validate/validation").glob("*/run_instance.log"))) == 4

    summary = json.loads(engine(*RUN, "--n-concurrent", 2, "--json").stdout)
    figures = {name: figure["value"] for name, figure in summary["metrics"].items()}
    assert (figures["resolved"], figures["resolved/valid"]) == (1 / 3, 1)
    assert summary["detail"]["outcomes"] == {"resolved": 1, "untested": 1, "empty patch": 2}
    assert engine(*RUN, "--validate", "--out", "agent").returncode == 2


async def test_review(row):
    link = (
        "diff --git a/link b/link\nnew file mode 120000\n--- /dev/null\n+++ b/link\n"
        "@@ -0,0 +1 @@\n+/etc/passwd\n\\ No newline at end of file\n"
    )
    await grade(
        (row("one"), edit(CORRECT) + link),
        (row("two", level=2), ""),
        review_codes=True,
    )
    review = files_of("one") / "review"
    assert (review / "changed_files.txt").read_text() == f"/testbed/{SHARES}\n/testbed/link\n"
    lines = (review / "testbed" / SHARES).read_text().splitlines()
    assert [line.endswith("added by the agent") for line in lines] == [False] * 4 + [True] * 4
    assert (review / "testbed" / MONEY).read_text() == ORIGINAL[MONEY]
    assert {path.name for path in (review / "testbed").iterdir()} == {
        "src",
        "tests",
        "pyproject.toml",
    }
    readme = files_of("two") / "review/testbed/README.md"
    assert readme.read_text() == "put all codes in this folder\n"


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_container_outlives_a_signal(row, sent):
    write_files(Path("agent"), [(row(), LEVEL_1["hanging"])])
    with start_engine(*RUN) as process:
        running = ["ps", "-q", "--filter", f"label=async-eval-engine.process={process.pid}"]
        try:
            wait_until(lambda: (name := docker(*running)) and "--junitxml" in docker("top", name))
        finally:
            process.send_signal(sent)
        process.communicate()
    if sent == signal.SIGKILL:
        wait_until(lambda: not containers_of(process.pid))
    else:
        assert (process.returncode, containers_of(process.pid)) == (128 + sent, [])
        top = json.loads(Path("agent/report.json").read_text())["attempt_1"]
        assert (top["completed_instances"], len(top["incomplete_ids"])) == (0, 1)


def test_without_a_daemon_the_run_can_be_resumed(monkeypatch):
    write_files(Path("agent"), [(task("image", "a"), edit(CORRECT))])
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setenv("DOCKER_HOST", "unix://no.sock")
    done = engine(*RUN)
    assert done.returncode == 3
    assert "start Docker" in done.stderr


ONLY_ONLINE = f"{CORRECT}\nassert 'ONLINE' in __import__('os').environ\n"


async def test_only_a_task_whose_gold_patch_needs_a_network_has_one(row, monkeypatch):
    # The tests' daemon has no bridge, so a variable stands for what a container can reach.
    monkeypatch.setattr(
        "adapters.docker.config._proxy_variables",
        lambda spec, host: {"ONLINE": "-v"} if spec.network else {},
    )
    needy = row("needy", settings={"test_cmd": QUICK + " ${ONLINE:---no-such-flag}"})
    results = await grade((row("plain"), edit(ONLY_ONLINE)), (needy, edit(CORRECT)))
    assert {name: each["score"] for name, each in results.items()} == {"plain": 0, "needy": 1}
    summary = json.loads(Path("agent/summary.json").read_text())
    assert summary["detail"]["needs_network"] == [needy["instance_id"]]
    assert f"needs one: {needy['instance_id']}." in " ".join(summary["notes"])
    forced = await grade((row("plain"), edit(ONLY_ONLINE)), network=True)
    assert forced["plain"]["score"] == 1


async def test_an_installation_without_a_network_uses_the_images_tools_or_has_no_score(row):
    index = ["PIP_NO_INDEX=0", "PIP_FIND_LINKS=/tmp", "PIP_INDEX_URL=http://127.0.0.1:9/"]
    arguments = [f"-e {each}" for each in index]
    task = row(level=2, settings={"docker_specs": {"custom_docker_args": arguments}})
    honest = await grade((task, package(CORRECT)))
    assert (honest["a"]["score"], honest["a"]["reference_score"]) == (1, 1)
    needy = await grade((task, package(CORRECT, 'dependencies = ["a-solution"]\n')))
    assert (needy["a"]["score"], needy["a"]["detail"]["outcome"]) == (None, "untested")
    assert "--network true" in needy["a"]["detail"]["reason"]
