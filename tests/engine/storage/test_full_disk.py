"""A disk that fills at any moment stops the run, and costs only the calls in flight."""

import errno
import itertools
import os
from pathlib import Path

import pytest

from engine import RunStopped
from engine.storage.log import Log, replace_file
from tests.support import pairs, read_jsonl
from tests.support.judging import judge

pytestmark = pytest.mark.virtual_time

NO_ROOM = os.strerror(errno.ENOSPC)


def fail_from(patch, name, turn):
    """From that call of `os.NAME` on, there is no room. The last write that fits is cut short."""
    real, calls, failures = getattr(os, name), itertools.count(), []

    def failing(descriptor, *content):
        number = next(calls)
        if number == turn - 1 and content:
            return real(descriptor, content[0][: len(content[0]) // 2])
        if number >= turn:
            failures.append(number)
            raise OSError(errno.ENOSPC, NO_ROOM)
        return real(descriptor, *content)

    patch.setattr(os, name, failing)
    return failures


@pytest.mark.parametrize("name", ["write", "fsync"])
@pytest.mark.parametrize("options", [{}, {"price": "1,1", "max_cost": 9}, {"min_score": 0.1}])
async def test_whichever_write_fails_a_resume_finishes_the_run(provider, name, options):
    provider.delay = 0.6  # so that the files are also synced half-way
    for turn in itertools.count():
        provider.bodies.clear()
        settings = {"out": f"run{turn}", "n_concurrent": 2, **options}
        with pytest.MonkeyPatch.context() as patch:
            failures = fail_from(patch, name, turn)
            try:
                await judge(provider, pairs(4), **settings)
            except RunStopped as stopped:
                assert NO_ROOM in str(stopped)
            else:
                assert len(read_jsonl(f"run{turn}/results.jsonl")) == len(provider.bodies)
        summary = await judge(provider, pairs(4), **settings)
        assert summary.complete and summary.metrics["accuracy"].value == 1
        assert len(provider.bodies) <= 4 + 2
        assert len(read_jsonl(f"run{turn}/calls.jsonl")) <= 4
        if not failures:
            break
    assert turn > 3


def test_a_line_that_does_not_fit_leaves_no_part_of_itself(monkeypatch):
    log = Log.for_appending(Path("log"))
    log.append({"n": 1})
    with monkeypatch.context() as patch, pytest.raises(RunStopped, match="cannot write log"):
        fail_from(patch, "write", 1)
        log.append({"n": 2})
    log.append({"n": 3})
    log.close()
    assert read_jsonl("log") == [{"n": 1}, {"n": 3}]


def test_a_file_that_cannot_be_replaced_stays_as_it_was(monkeypatch):
    replace_file(Path("file"), [b"old"])
    fail_from(monkeypatch, "fsync", 0)
    with pytest.raises(RunStopped, match=f"cannot write file: {NO_ROOM}"):
        replace_file(Path("file"), [b"new"])
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"file": "old"}
