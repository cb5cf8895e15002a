import json
from pathlib import Path

import pytest

from checkers.featurebench.table import tokens_used
from engine.cli.main import main
from tests.support import write_jsonl

A, Z = "a__x.1.t.h.lv2", "z__y.1.t.h.lv1"


def add(name, attempt, passed, failed, resolved=False, tokens=None):
    tally = {"success": ["p"] * passed, "failure": ["f"] * failed}
    rate = passed / ((passed + failed) or 1)
    report = {"resolved": resolved, "pass_rate": rate, "tests_status": {"FAIL_TO_PASS": tally}}
    folder, logs = (
        Path(top, name, f"attempt-{attempt}") for top in ("eval_outputs", "run_outputs")
    )
    folder.mkdir(parents=True)
    (folder / "report.json").write_text(json.dumps({name: report}))
    if tokens:
        logs.mkdir(parents=True)
        write_jsonl(logs / "codex_events.jsonl", [{"input_tokens": tokens, "output_tokens": 1}])


def summarize(*flags):
    assert main(["summarize", "--path", "eval_outputs", *flags]) == 0
    [path] = Path().glob("cal_eval_outputs_????????_??????.csv")
    header, *lines = path.read_text().splitlines()
    assert header == (
        "task_id,repo,level,is_resolved,pass_rate,total,num_passed,num_failed,"
        "prompt_tokens,completion_tokens"
    )
    return lines


@pytest.mark.parametrize(
    ("flags", "z", "a"),
    [
        ([], "1,1.0,4,4,0,30,1", "0,0.25,4,1,3,0,0"),
        (["--attempt-mode", "worst"], "0,0.0,0,0,0,0,0", "0,0.25,4,1,3,0,0"),
        (["--attempt-mode", "2"], "0,1.0,4,4,0,20,1", None),
        (["--attempt-mode", "2", "--merge"], "0,0.5,4,2,2,10.0,0.5", "0,0.25,4,1,3,0.0,0.0"),
        (["--attempt-mode", "9", "--merge"], "1,0.6666666667,4,3,1,16.67,0.67", None),
    ],
)
def test_attempt_modes(flags, z, a):
    add(Z, 10, 4, 0, resolved=True, tokens=100)
    add(Z, 3, 4, 0, resolved=True, tokens=30)
    add(Z, 2, 4, 0, tokens=20)
    add(Z, 1, 0, 0)
    if a:
        add(A, 1, 1, 3)
    assert summarize(*flags) == [f"{Z},z/y,lv1,{z}", *([f"{A},a/x,lv2,{a}"] if a else [])]


def test_tasks_without_that_attempt_are_counted_and_names_stay_text(capsys):
    add("=1+1.lv1", 2, 1, 0)
    add(A, 1, 1, 0)
    assert summarize("--attempt-mode", "2")[0].startswith("'=1+1.lv1,'=1+1,")
    assert "Left out 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--path", "missing"], "No such file"),
        (["--path", "."], "has no INSTANCE/attempt-N/report.json"),
        (["--path", "eval_outputs"], "report.json is not a report"),
        (["--path", ".", "--merge"], "needs a number"),
        (["--path", ".", "--attempt-mode", "0"], "not best, worst or"),
    ],
)
def test_mistakes(capsys, flags, message):
    add(A, 1, 1, 0)
    Path("eval_outputs", A, "attempt-1/report.json").write_text("{")
    assert main(["summarize", *flags]) == 2
    assert message in capsys.readouterr().err


OPENAI = {"prompt_tokens": 7, "completion_tokens": 2}
PLAIN = {"input_tokens": 7, "output_tokens": 2}
CLAUDE = {"inputTokens": 1, "cacheReadInputTokens": 2, "cacheCreationInputTokens": 4}


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("trajectory.json", {"llm_metrics": {"accumulated_token_usage": OPENAI}}),
        ("trajectory.json", {"llm_metrics": OPENAI}),
        ("gemini_cli_stream_output.jsonl", {"stats": PLAIN}),
        ("gemini_cli_stream_output.jsonl", PLAIN),
        ("gemini_cli_stream_output.jsonl", {"usage": PLAIN}),
        ("claude_code_stream_output.jsonl", {"modelUsage": {**CLAUDE, "outputTokens": 2}}),
        ("claude_code_stream_output.jsonl", {"modelUsage": [CLAUDE, {"outputTokens": 2}]}),
        (
            "claude_code_stream_output.jsonl",
            {"result": {"modelUsage": {"large": CLAUDE, "small": {"outputTokens": 2}}}},
        ),
        ("codex_events.jsonl", {"usage": PLAIN}),
        ("codex_events.jsonl", PLAIN),
    ],
)
def test_tokens_come_from_the_last_entry_that_has_them(name, entry):
    entries = [json.loads(json.dumps(entry).replace("2", "9")), entry, {"result": "done"}]
    lines = "".join(json.dumps(each) + "\n" for each in entries) + '{"cut sho'
    Path(name).write_text(json.dumps(entries) if name.endswith(".json") else lines)
    assert tokens_used(Path()) == (7, 2)
