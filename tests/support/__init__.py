"""What the tests share."""

import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import msgspec
import pytest

from engine.cli.main import main

ROOT = Path(__file__).parents[2]
ENGINE = str(Path(sys.executable).with_name("engine"))


def need(available, reason):
    """Skip on a user's machine. CI provides everything, so there the test fails instead."""
    if not available:
        (pytest.fail if os.environ.get("ENGINE_TEST_REQUIRE_ALL") else pytest.skip)(reason)
    return available


def engine(*arguments, **settings):
    """Run the real command."""
    command = [ENGINE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **settings)


def in_process(*arguments):
    """As `engine`, without the cost of starting Python. It cannot be called on an event loop."""
    words = list(map(str, arguments))
    with redirect_stdout(StringIO()) as printed, redirect_stderr(StringIO()) as said:
        try:
            status = main(words)
        except SystemExit as ended:  # by --help
            status = ended.code
    return subprocess.CompletedProcess(words, status, printed.getvalue(), said.getvalue())


def start_engine(*arguments, **settings):
    command = [ENGINE, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **settings)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pairs(count, start=0):
    """Pairs in which the chosen answer is the longer."""
    return [
        {
            "id": n,
            "subset": "s",
            "prompt": f"Question {n}?",
            "chosen": "A full answer.",
            "rejected": "No.",
        }
        for n in range(start, start + count)
    ]


def afresh(summary):
    """A summary, or a mapping of them, without what says that its run was resumed."""
    if isinstance(summary, dict) and "reused" in summary:
        return summary | {"reused": 0, "reused_since": None}
    if isinstance(summary, dict):
        return {name: afresh(each) for name, each in summary.items()}
    return msgspec.structs.replace(summary, reused=0, reused_since=None)
