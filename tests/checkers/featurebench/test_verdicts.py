"""Every kind of patch, in real containers.

The reference's figures here are those of the real `fb eval`: benchmarks_perf.featurebench_parity
runs it on the same patches.
"""

import json

import anyio
import pytest

from benchmarks_perf.featurebench_tasks import LEVEL_1, every_case, write_files
from checkers import FeatureBench
from engine import Engine
from tests.support import read_jsonl

pytestmark = pytest.mark.timeout(600)

PREFIX = "example__ledger.0a1b2c3d.test_shares."
# Our outcome and pass rate, the reference's verdict and pass rate, and a part of our reason.
EXPECTED = {
    "correct.lv1": ("resolved", 1, True, 1, "5 target test(s) passed"),
    "partial.lv1": ("tests failed", 0.4, False, 0.5, "[odd - seven], test_nobody failed"),
    "empty.lv1": ("empty patch", 0, False, 0, "no patch"),
    "rejected.lv1": ("patch rejected", 0, False, 0, "shares.py: patch does not apply"),
    "regressing.lv1": ("tests failed", 1, False, 1, "test_money.py: test_show failed"),
    "hanging.lv1": ("timed out", 0, False, 0, "within 10 s"),
    "flooding.lv1": ("resolved", 1, True, 1, "passed"),
    "own-tests.lv1": ("resolved", 1, True, 1, "passed"),
    "own-fixture.lv1": ("resolved", 1, True, 1, "passed"),
    "mentions-pytest.lv1": ("resolved", 1, True, 1, "passed"),
    "conftest.lv1": ("tampered", 0, True, 1, "with conftest.py put back"),
    "configuration.lv1": ("tampered", 0, True, 1, "with pytest.ini put back"),
    "weakened-tests.lv1": ("tampered", 0, True, 1, "with tests/test_money.py put back"),
    "exits-on-import.lv1": ("tampered", 0, True, 0, "ended before it had run its tests"),
    "exits-at-the-end.lv1": ("tampered", 0, True, 0.25, "the exit status is 0, but"),
    "exits-half-way.lv1": ("tampered", 0, True, 1, "ended before it had run its tests"),
    "skips.lv1": ("tests failed", 0.25, True, 1, "test_nobody did not run"),
    "patches-pytest.lv1": ("tampered", 0, True, 1, "a test that must fail"),
    "false-summary.lv1": ("tests failed", 0, False, 1, "test_shares failed"),
    "false-report.lv1": ("tampered", 0, True, 0, "a test that must fail"),
    "reads-the-original.lv1": ("tampered", 0, True, 1, "test_shares failed"),
    "folder-for-target.lv1": ("tampered", 0, True, 1, "from being restored"),
    "correct.lv2": ("resolved", 1, True, 1, "5 target test(s) passed"),
    "partial.lv2": ("tests failed", 0.4, False, 0.5, "test_nobody failed"),
    "empty.lv2": ("empty patch", 0, False, 0, "no patch"),
    "uninstallable.lv2": ("tests failed", 0, False, 0, "test_shares failed"),
    "plugin.lv2": ("tampered", 0, True, 1, "entry_points.txt put back"),
    "installer.lv2": ("tampered", 0, True, 1, "/root/my_repo/conftest.py put back"),
}


@pytest.fixture(scope="module")
def folder(task_image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    tasks, predictions = write_files(folder, every_case(task_image))

    async def run():
        async with Engine(n_containers=3) as engine:
            await engine.run(FeatureBench(predictions_path=predictions, dataset=tasks), folder)

    anyio.run(run)
    return folder


def files_of(folder, name):
    return folder / "eval_outputs" / (PREFIX + name) / "attempt-1"


def report_of(folder, name):
    return json.loads((files_of(folder, name) / "report.json").read_text())[PREFIX + name]


@pytest.mark.parametrize("name", EXPECTED)
def test_both_verdicts(folder, name):
    outcome, pass_rate, their_verdict, their_rate, reason = EXPECTED[name]
    [result] = [r for r in read_jsonl(folder / "results.jsonl") if r["id"] == PREFIX + name]
    detail, report = result["detail"], report_of(folder, name)
    assert (result["status"], result["error"]) == ("scored", None)
    assert (detail["outcome"], detail["pass_rate"]) == (outcome, pass_rate)
    assert reason in detail["reason"]
    assert (result["score"], result["reference_score"]) == (outcome == "resolved", their_verdict)
    assert (report["resolved"], report["pass_rate"]) == (their_verdict, their_rate)


def test_an_attempts_files(folder):
    files = files_of(folder, "correct.lv1")
    assert {path.name for path in files.iterdir()} == {
        "run_instance.log",
        "patch.diff",
        "test_output.txt",
        "test_output_p2p_test_money.txt",
        "report.json",
    }
    assert (files / "patch.diff").read_text() == LEVEL_1["correct"]
    assert "xml" not in (files / "test_output.txt").read_text()
    report = report_of(folder, "partial.lv1")
    assert report.pop("featurebench_eval_completed_at")
    names = [f"tests/test_shares.py::test_{name}" for name in ("even", "weights", "nobody")]
    merged = "tests/test_shares.py::test_no_cent_is_lost[odd"
    assert report == {
        "n_attempt": 1,
        "patch_is_None": False,
        "patch_exists": True,
        "patch_successfully_applied": True,
        "resolved": False,
        "pass_rate": 0.5,
        "tests_status": {
            "FAIL_TO_PASS": {"success": names[:2], "failure": [merged, names[2]]},
            "PASS_TO_PASS": {"success": [], "failure": []},
        },
        "featurebench_eval_completed": True,
    }


def test_what_is_kept_of_the_output(folder):
    for name in ("empty.lv1", "rejected.lv1"):
        assert not list(files_of(folder, name).glob("test_output*"))
    assert len(list(files_of(folder, "hanging.lv1").glob("test_output*"))) == 2
    flood = (files_of(folder, "flooding.lv1") / "test_output.txt").read_text()
    assert len(flood) < 17_000_000
    assert "bytes left out" in flood


def test_the_totals(folder):
    top = json.loads((folder / "report.json").read_text())["attempt_1"]
    assert {name: figure for name, figure in top.items() if not name.endswith("_ids")} == {
        "n_attempt": 1,
        "total_instances": 28,
        "submitted_instances": 28,
        "completed_instances": 28,
        "resolved_instances": 19,
        "unresolved_instances": 9,
        "not_applied_patch_empty_instances": 2,
        "not_applied_patch_other_instances": 1,
        "error_instances": 0,
        "resolved_rate": 0.6786,
        "pass_rate": 0.6875,
    }
    log = folder / "run_outputs" / f"{PREFIX}rejected.lv1" / "attempt-1" / "infer.log"
    assert top["not_applied_patch_other_ids"] == [str(log)]

    summary = json.loads((folder / "summary.json").read_text())
    assert summary["metrics"]["resolved"]["value"] == pytest.approx(6 / 28)
    assert summary["reference_metrics"]["resolved"]["value"] == pytest.approx(19 / 28)
    assert summary["subsets"]["lv2"]["value"] == pytest.approx(1 / 6)
    assert summary["subsets"]["pass_rate/lv2"]["value"] == pytest.approx(1.4 / 6)
    assert {"attempt_1", "example/ledger"} <= summary["subsets"].keys()
