"""The examples in the README, the guides and the reference pages.

In a `console` block, each line that starts with `$ ` is run, and its output must be what follows
it, where `...` stands for any text. A block whose first line is a comment with a file's name is
saved as that file. In a `console varies` block, the numbers depend on timing and may be any.

To rewrite the output that no longer matches, set ENGINE_UPDATE_DOCS=1.
"""

import ast
import json
import os
import re
import shlex
import shutil
import socket
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from engine.api import options
from engine.cli import flags
from engine.cli.main import build_parser
from engine.cli.sweep import Settings
from tests.support import ROOT, need, wait_until
from tests.support.docker import docker, image
from tests.support.provider import longer_wins
from tests.support.terminal import terminal

README = ROOT / "README.md"
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
REFERENCE = sorted(ROOT.glob("docs/*.md"))
PATCHES = ROOT / "docs/guides/grade-patches.md"

BLOCK = re.compile(r"^```([\w ]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
FILE_NAME = re.compile(r"\{?# (\w+\.\w+)( #\})?\n")
PROGRESS = re.compile(r"^.*: [\d,/]+ done, .*\n", re.MULTILINE)  # bars, on a terminal

# These need the Hub, weights, a cluster, real images or the reader's own files, so their flags are
# checked and they are not run.
NEEDS_MORE = re.compile(
    r"^run (?!.*--dataset examples/)(?!--n-concurrent)|--recipe|--ray-address"
    r"|^(summarize|clean|doctor|serve)"
)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("engine ")]


def each_of(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


def matches(expected, got):
    """`...` alone on a line stands for any lines, and within a line for any part of one."""
    lines = [
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in expected.strip().splitlines()
    ]
    return bool(re.fullmatch("".join(lines), got.strip() and got.strip() + "\n"))


def without_numbers(text):
    return re.sub(r" *\$?\d[\d,]*(\.\d+)?", " N", text)


@pytest.mark.parametrize(
    ("expected", "got", "result"),
    [
        ("a\n...\nd", "a\nb\nc\nd\n", True),
        ("a ... d", "a b c d", True),
        ("a ... d", "a b\nc d", False),
        ("score 96.00", "score 96.25", False),
        ("a", "a\nwarning", False),
        ("", "warning", False),
    ],
)
def test_output_is_compared_strictly(expected, got, result):
    assert matches(expected, got) is result


class Reader:
    """Follows a page from top to bottom. Its servers get a free port in place of the page's."""

    def __init__(self, start, page):
        self._start, self._page = start, page
        self._status, self._servers = 0, []
        self._ports = {port: free_port() for port in re.findall(r"--port (\d+)", page.read_text())}

    def follow(self):
        for language, text in BLOCK.findall(self._page.read_text()):
            if name := FILE_NAME.match(text):
                Path(name[1]).write_text(self._here(text))
            elif language.startswith("console"):
                steps = list(STEP.finditer(text))
                assert "".join(step[0] for step in steps) == text
                for step, following in zip(steps, [*steps[1:], None], strict=True):
                    may_fail = bool(following and following[1] == "echo $?")
                    self._check(step, may_fail=may_fail, varies=language.endswith("varies"))

    def _check(self, step, *, may_fail, varies):
        line, expected = step.groups()
        got = PROGRESS.sub("", self._type(self._here(line).replace("\\\n", ""), expected))
        assert may_fail or self._status == 0, f"$ {line}\n{got}"
        for shown, real in self._ports.items():
            got = got.replace(f":{real}", f":{shown}")
        is_status = line == "echo $?"
        comparable = without_numbers if varies and not is_status else str
        if matches(comparable(expected), comparable(got)):
            return
        assert os.environ.get("ENGINE_UPDATE_DOCS"), f"$ {line}\n{got}\nThe page has:\n{expected}"
        updated = f"$ {line}\n{got.strip()}".strip() + "\n"
        self._page.write_text(self._page.read_text().replace(step[0], updated, 1))

    def _type(self, line, expected):
        status, self._status = self._status, 0
        if line == "echo $?":
            return str(status)
        if line.startswith("cd "):
            os.chdir(line.removeprefix("cd "))
            return ""
        if line.endswith(" &"):
            return self._serve(line.removesuffix(" &"), expected)
        if line == "kill $!":
            server = self._servers.pop()
            server.process.terminate()
            server.wait()
            return ""
        command = self._start(line)
        self._status = command.wait()
        return command.shown

    def _serve(self, line, expected):
        self._servers.append(server := self._start(line))
        port, lines = int(re.search(r"--port (\d+)", line)[1]), expected.count("\n")
        wait_until(
            lambda: (
                not server.process.is_alive()
                or (is_listening(port) and server.shown.count("\n") >= lines)
            )
        )
        assert server.process.is_alive(), server.shown
        return server.shown

    def _here(self, text):
        for shown, real in self._ports.items():
            text = re.sub(rf"(--port |127\.0\.0\.1:){shown}", rf"\g<1>{real}", text)
        return text


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with terminal() as start:
        yield start


def succeed(command):
    assert command.wait() == 0, command.shown
    return command.shown


def test_the_readme_shows_what_make_run_prints(start, monkeypatch):
    need(shutil.which("make"), "make is not installed")
    for name in ("Makefile", "engine.toml", "engine"):
        Path(name).symlink_to(ROOT / name)
    Path(".venv").symlink_to(sys.prefix)
    monkeypatch.setenv("MAKEFLAGS", f"UV={shutil.which('true')}")  # everything is installed
    monkeypatch.delenv("MAKELEVEL", raising=False)
    Reader(start, README).follow()
    assert len(list(Path("runs").glob("*/summary.json"))) == 3


@each_of(page for page in GUIDES if page != PATCHES)
def test_a_guide_can_be_followed(start, page):
    assert blocks(page, "console")
    if "$ curl" in page.read_text():
        need(shutil.which("curl"), "curl is not installed")
    if "$ engine run code" in page.read_text():
        need(shutil.which("bwrap"), "install bubblewrap")
    Reader(start, page).follow()


def test_the_guide_to_patches_can_be_followed(start, monkeypatch):
    """Its image is built on the tests' own, which has Python and needs no network."""
    base = f"FROM {image('TASK')}\nRUN rm -rf /root/my_repo /testbed"

    def start_offline(line):
        if line.startswith("docker build"):
            dockerfile = Path("patches/Dockerfile")
            dockerfile.write_text(re.sub(r"(?m)^FROM .*", base, dockerfile.read_text()))
        return start(line)

    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    Reader(start_offline, PATCHES).follow()
    docker("rmi", "bills-task:1")


@pytest.fixture
def project(provider, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "engine/cli/starter/engine.toml", ".")
    shutil.copy(ROOT / "engine/cli/starter/pairs.jsonl", ".")
    provider.respond = lambda body: f"Verdict: yes\n{longer_wins(body)}"
    for prefix, url in (("OPENAI", provider.url), ("ANTHROPIC", provider.root)):
        monkeypatch.setenv(f"{prefix}_BASE_URL", url)


def check_flags(words):
    arguments = build_parser(words).parse_args(words)
    if kind := getattr(arguments, "benchmark", None):
        given = flags.given(arguments)
        options.build(kind, {k: v for k, v in given.items() if k not in options.fields(Settings)})


@each_of(filter(commands, [README, *GUIDES, *REFERENCE]))
def test_commands(project, start, page):
    for words in commands(page):
        check_flags(words)
        if not NEEDS_MORE.search(" ".join(words)):
            succeed(start(["engine", *words]))


@each_of(page for page in REFERENCE if blocks(page, "python"))
def test_python(project, start, page):
    for code in blocks(page, "python"):
        if re.search("ray_address|sandbox|FeatureBench", code):
            compile(code, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        else:
            succeed(start(["python", "-c", code]))


@each_of(page for page in REFERENCE if blocks(page, "toml"))
def test_configurations(project, start, page):
    for text in blocks(page, "toml"):
        tables = tomllib.loads(text)
        if tables.keys() & {"run", "providers"}:
            Path("example.toml").write_text(
                text if "run" in tables else Path("engine.toml").read_text() + text
            )
            shown = succeed(start("engine run example.toml --json"))
            assert json.loads(shown[shown.index("[\n") :])


@each_of([README, *GUIDES, *REFERENCE])
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]*)", README.read_text())
    assert not {*GUIDES, *REFERENCE} - {ROOT / target for target in linked}


def test_the_benchmark_on_the_page_about_extending_runs(project, start):
    Reader(start, ROOT / "docs/extending.md").follow()
    assert Path("runs/sums/replies/0/reply.txt").exists()


def test_the_benchmark_with_containers_on_that_page_runs(project, provider, start):
    [code] = [each for each in blocks(ROOT / "docs/extending.md", "python") if "Scripts" in each]
    Path("scripts.py").write_text(code)
    rows = [
        {"id": "../a", "prompt": "echo 1", "expected": "1", "topic": "right"},
        {"id": 7, "prompt": "echo 2", "expected": "1", "topic": None},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    provider.respond = lambda body: body["messages"][-1]["content"]
    flags = f"--model openai/m --dataset rows.jsonl --image {image('BASE')} --out run"
    succeed(start(f"engine run scripts.py:Scripts {flags}"))
    subsets = json.loads(Path("run/summary.json").read_text())["subsets"]
    assert {name: each["value"] for name, each in subsets.items()} == {"right": 1, "other": 0}
    assert Path("run/logs/7/out.txt").read_text() == "2\n"
    rescoring = start("engine rescore run --code scripts.py:Scripts")
    assert (rescoring.wait(), "repeat the run's command" in rescoring.shown) == (2, True)
