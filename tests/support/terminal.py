"""Types a page's commands as a reader would, and keeps what a terminal would show.

`engine` and `python` are forked from a process that has already imported the engine. Each is
still a process of its own, with its own signals and exit status, but starts in milliseconds.
"""

import ast
import asyncio
import atexit
import multiprocessing
import os
import runpy
import shlex
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = [
    *("pytest", "engine.cli.main", "engine.cli.run", "engine.cli.session", "adapters.prices"),
    *("adapters.chat.providers", "adapters.transports.http1", "engine.analysis.report"),
    *("checkers.judge.benchmark", "checkers.arena.benchmark", "checkers.ifeval.benchmark"),
    *("checkers.rewardbench.judging.benchmarks", "checkers.rewardbench.reward.benchmarks"),
]


class Command:
    def __init__(self, words, output):
        _FORKS.set_forkserver_preload(_PRELOADED)
        self._output = output
        self.process = _FORKS.Process(target=_run, args=(words, dict(os.environ), output))
        self.process.start()  # in the present working directory

    @property
    def shown(self):
        return self._output.read_text()

    def wait(self):
        self.process.join()
        return self.process.exitcode


@contextmanager
def terminal():
    """Yields a function that starts a command. Whatever is still running at the end is killed."""
    started = []

    def start(line):
        words = shlex.split(line, comments=True) if isinstance(line, str) else line
        output = Path(folder, str(len(started)))
        output.touch()
        started.append(Command(words, output))
        return started[-1]

    with tempfile.TemporaryDirectory() as folder:
        try:
            yield start
        finally:
            for command in started:
                command.process.kill()
                command.wait()


def _run(words, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
        stream.reconfigure(line_buffering=True)
    try:
        _dispatch(words)
    finally:
        atexit._run_exitfuncs()  # a forked process would leave without them


def _dispatch(words):
    match words:
        case ["engine", *_]:
            from engine.cli.main import command

            sys.argv = words
            command()
        case ["python", "-c", source]:  # as in a notebook, it may `await`
            code = compile(source, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if awaitable := eval(code, {"__name__": "__main__"}):
                asyncio.run(awaitable)
        case ["python", script]:
            sys.argv, sys.path[:0] = [script], [str(Path(script).resolve().parent)]
            runpy.run_path(script, run_name="__main__")
        case ["uvicorn", *_]:
            sys.argv = words
            runpy.run_module("uvicorn", run_name="__main__")
        case _:
            os.execvp(words[0], words)
