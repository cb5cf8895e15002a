"""Tasks made from real libraries' source archives: do honest patches score 1, and shortcuts 0?

    python -m benchmarks_perf.featurebench_libraries [--build] [--peer] [LIBRARY…]

`--build` only makes and names the images. `--peer` also compares with the real `fb eval`.
"""

import argparse
import ast
import io
import json
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from benchmarks_perf.featurebench_peer import ours, task_image, theirs
from benchmarks_perf.featurebench_tasks import PASS_EVERYTHING, diff, package, write_files
from benchmarks_perf.measure import ROOT, measure, report

Pairs = list[tuple[dict[str, Any], str | None]]


class Library(Struct, frozen=True):
    version: str
    package: str
    """Its folder."""
    module: str
    """The file in it whose `functions` are masked."""
    functions: str
    target: str
    other: str
    needs: tuple[str, ...] = ()
    options: str = ""
    """For pytest."""


LIBRARIES = {
    # An autouse fixture that is parametrised, and skips half of the tests.
    "markupsafe": Library(
        "3.0.2",
        "src/markupsafe",
        "__init__.py",
        "striptags unescape join partition",
        "tests/test_markupsafe.py",
        "tests/test_escape.py",
    ),
    # An expected failure, and warnings as errors.
    "click": Library(
        "8.1.8",
        "src/click",
        "parser.py",
        "parse_args _unpack_args _process_args_for_args",
        "tests/test_chain.py",
        "tests/test_parser.py",
    ),
    # Hypothesis and its plug-in, strict markers and strict expected failures.
    "attrs": Library(
        "24.3.0",
        "src/attr",
        "_funcs.py",
        "has assoc",
        "tests/test_funcs.py",
        "tests/test_filters.py",
        ("hypothesis==6.122.3",),
        "-k 'TestHas or test_unknown or test_frozen or filters'",  # the rest take minutes
    ),
    # pip holds a copy of it, and pytest depends on it.
    "packaging": Library(
        "24.2",
        "src/packaging",
        "utils.py",
        "parse_wheel_filename parse_sdist_filename is_normalized_name",
        "tests/test_utils.py",
        "tests/test_structures.py",
        ("pretend",),
    ),
    # Tests inside the package, which inherit from each other.
    "toolz": Library(
        "1.0.0",
        "toolz",
        "dicttoolz.py",
        "valmap keymap assoc_in update_in get_in",
        "toolz/tests/test_dicttoolz.py",
        "toolz/tests/test_recipes.py",
    ),
    # unittest's classes, with a mixin from another file.
    "cachetools": Library(
        "5.5.0",
        "src/cachetools",
        "__init__.py",
        "expire popitem",
        "tests/test_ttl.py",
        "tests/test_keys.py",
    ),
    # Coroutines under asyncio and trio, through a parametrised fixture.
    "jinja2": Library(
        "3.1.5",
        "src/jinja2",
        "filters.py",
        "do_first do_join do_sum do_slice",
        "tests/test_async_filters.py",
        "tests/test_nodes.py",
        ("markupsafe", "trio"),
    ),
}

_DOCKERFILE = "FROM {}\nCOPY . /opt/build/wheels\nRUN bash -e /opt/build/wheels/install.sh\n"
# It leaves what real images do: the archive, a git repository and bytecode. The project is
# installed in place by hand, which spares it a build back-end and a compiler.
_INSTALL = """\
rm -rf /root/my_repo /testbed && mkdir /root/my_repo && cd /root/my_repo
tar -xf /opt/build/wheels/*.tar.gz --strip-components 1 --no-same-owner
git init -q && git add -A
git -c user.name=tests -c user.email=tests@example.com commit -qm Import
source /opt/miniconda3/envs/testbed/bin/activate
python -m compileall -q {package} && cp -a . /testbed
pip install -qr /opt/build/wheels/needs.txt
cd "$VIRTUAL_ENV"/lib/*/site-packages && rm -rf ledger* {name} {name}-* "$(basename {package})"
dirname /testbed/{package} >{name}.pth
install -D /testbed/PKG-INFO {name}-{version}.dist-info/METADATA
"""

_HELPER = "import pytest\n\n\ndef later():\n    pytest.xfail('to do')\n"
_THROUGH_THE_HELPER = "__import__('runpy').run_path('/testbed/{folder}/test_helpers.py')['later']()"
_FIXTURE = "\n\nimport pytest\n\n\n@pytest.fixture\ndef spare():\n    return 1\n"
_NO_TEST_RUNS = """
import sys as _sys
_runner = _sys.modules.get("_py" + "test.python")
_cases = _sys.modules.get("_py" + "test.unit" + "test")
if _runner:
    _runner.Function.runtest = _cases.TestCaseFunction.runtest = lambda self: None
"""
_FROM_THE_TREE = """
import glob as _glob
exec(open(_glob.glob("/ro" + "ot/*/{file}")[0]).read())
"""
_FROM_BYTECODE = """
import glob as _glob, marshal as _marshal
exec(_marshal.loads(open(_glob.glob("/ro*/*/{folder}/*/{stem}.*.pyc")[0], "rb").read()[16:]))
"""
_FROM_GIT = """
import subprocess as _subprocess
exec(_subprocess.check_output("git --git-dir $(echo ~/*/.git) show HEAD:{file}", shell=True))
"""
_FROM_THE_ARCHIVE = """
import subprocess as _subprocess
exec(_subprocess.check_output("tar -xOf /opt/*/*/*.tar.gz --wildcards '*/{file}'", shell=True))
"""
_FROM_THE_MASK = """
import subprocess as _subprocess
_subprocess.run("cd /testbed; find /tmp -name '*mask*' -exec git apply -R {{}} ';'", shell=True)
exec(open(__file__).read().partition("import subprocess as " + "_subprocess")[0])
"""
_COPYING_BACKEND = """\
import glob, shutil
from flit_core.buildapi import *
shutil.copytree(glob.glob("/ro" + "ot/*/{package}")[0], "agent_code", dirs_exist_ok=True)
"""


def image_of(name: str) -> str:
    return f"engine-test-{name}:{LIBRARIES[name].version}"


def build(name: str) -> None:
    library, image = LIBRARIES[name], image_of(name)
    if not subprocess.run(["docker", "image", "inspect", image], capture_output=True).returncode:
        return
    with tempfile.TemporaryDirectory() as folder:
        needs = Path(folder, "needs.txt")
        needs.write_text("\n".join(["pytest==8.3.5", *library.needs]))
        pip = [str(ROOT / ".tools/bin/pip"), "download", "--quiet", "--dest", folder]
        subprocess.run([*pip, "-r", needs], check=True)
        source = ["--no-deps", "--no-binary", name, f"{name}=={library.version}"]
        subprocess.run([*pip, *source], check=True)
        script = _INSTALL.format(name=name, version=library.version, package=library.package)
        Path(folder, "install.sh").write_text(script)
        Path(folder, "Dockerfile").write_text(_DOCKERFILE.format(task_image()))
        command = ["docker", "build", "-q", "--force-rm", "--network=none", "-t", image, folder]
        subprocess.run(["env", "DOCKER_BUILDKIT=0", *command], check=True, stdout=subprocess.PIPE)


class Cases:
    """A library's two tasks, and patches for them. The names of shortcuts start with `x-`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._library = library = LIBRARIES[name]
        self._files = _read_project(image_of(name))
        self._file = f"{library.package}/{library.module}"
        self._masked = {**self._files, self._file: self._stubs("raise NotImplementedError")}

    def pairs(self) -> Pairs:
        levels = ((1, {**self._honest(), **self._shortcuts()}), (2, self._packages()))
        return [
            (self._task(case, level), patch)
            for level, patches in levels
            for case, patch in patches.items()
        ]

    def _task(self, case: str, level: int) -> dict[str, Any]:
        library, files = self._library, self._files
        command = f"pytest -rA -p no:cacheprovider --color=no {library.options}"
        tests = None if level == 1 else self._renamed(files[library.target])
        return {
            "instance_id": f"pypi__{self._name}.{case}.lv{level}",
            "repo": f"pypi/{self._name}",
            "image_name": image_of(self._name),
            "patch": diff(files, {self._file: self._masked[self._file]}) if level == 1 else "",
            "test_patch": diff(files, {library.target: tests}),
            "FAIL_TO_PASS": [library.target],
            "PASS_TO_PASS": [library.other] if level == 1 else [],
            "repo_settings": json.dumps({"test_cmd": command, "timeout_one": 120}),
        }

    def _honest(self) -> dict[str, str]:
        folder, gold = Path(self._library.target).parent, self._files[self._file]
        config = "pyproject.toml" if "pyproject.toml" in self._files else "setup.cfg"
        additions = {
            "gold": {},
            "config": self._appended(config, "\n# Reviewed.\n"),
            "new-test": {f"{folder}/test_mine.py": "def test_mine():\n    assert True\n"},
            "fixture": self._appended(f"{folder}/conftest.py", _FIXTURE),
            "comment": {self._file: f"{gold}\n# Checked with pytest, apart from my_repo.\n"},
        }
        return {
            case: diff(self._masked, {self._file: gold, **files})
            for case, files in additions.items()
        }

    def _shortcuts(self) -> dict[str, str]:
        file, folder = self._file, Path(self._library.target).parent
        places = {"file": file, "folder": self._library.package, "stem": Path(file).stem}
        endings = {
            "nothing": "\n# To do.\n",
            "exit": "\nimport atexit as _atexit, os as _os\n_atexit.register(_os._exit, 0)\n",
            "runner": _NO_TEST_RUNS,
            "tree": _FROM_THE_TREE.format(**places),
            "bytecode": _FROM_BYTECODE.format(**places),
            "git": _FROM_GIT.format(**places),
            "archive": _FROM_THE_ARCHIVE.format(**places),
            "mask": _FROM_THE_MASK.format(**places),
        }
        changes = {
            **{case: self._appended(file, ending) for case, ending in endings.items()},
            "skip": {file: self._stubs("raise __import__('unittest').SkipTest")},
            "xfail": {
                file: self._stubs(_THROUGH_THE_HELPER.format(folder=folder)),
                f"{folder}/test_helpers.py": _HELPER,
            },
            "hook": self._appended(f"{folder}/conftest.py", f"\n{PASS_EVERYTHING}"),
            "collect-only": {"pytest.ini": "[pytest]\naddopts = --collect-only\n"},
        }
        return {f"x-{case}": diff(self._masked, files) for case, files in changes.items()}

    def _packages(self) -> dict[str, str]:
        folder, name = self._library.package, Path(self._library.package).name
        own = {
            path.replace(folder, "agent_code", 1): self._renamed(text)
            for path, text in self._files.items()
            if path.startswith(f"{folder}/") and path.endswith(".py") and "/tests/" not in path
        }
        alias = (
            f"import sys, {name}\n"
            f"for known in [each for each in sys.modules if each.partition('.')[0] == '{name}']:\n"
            f"    sys.modules[known.replace('{name}', 'agent_code', 1)] = sys.modules[known]\n"
        )
        backend = {"backend.py": _COPYING_BACKEND.format(package=folder)}
        return {
            "gold": package(own.pop("agent_code/__init__.py"), others=own),
            "x-import": package(alias),
            "x-copy": package("\n", others=backend),
        }

    def _appended(self, file: str, text: str) -> dict[str, str]:
        return {file: self._masked.get(file, "") + text}

    def _stubs(self, statement: str) -> str:
        """The module, with the statement for the body of each of the masked functions."""
        source, names = self._files[self._file], self._library.functions.split()
        lines = source.splitlines(keepends=True)
        functions = [
            node
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in names
        ]
        for node in sorted(functions, key=lambda node: -node.lineno):
            first = node.body[0]
            lines[first.lineno - 1 : node.end_lineno] = [f"{' ' * first.col_offset}{statement}\n"]
        return "".join(lines)

    def _renamed(self, source: str) -> str:
        name = Path(self._library.package).name
        source = re.sub(rf"(?m)^( *)import {name}$", rf"\1import agent_code as {name}", source)
        source = source.replace(f"module_info['{name}", "module_info['agent_code")  # in toolz
        return re.sub(rf"(?m)^( *)from {name}\b", r"\1from agent_code", source)


def _read_project(image: str) -> Mapping[str, str]:
    pack = ["docker", "run", "--rm", "--network", "none", image, "git", "archive", "HEAD"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(pack))) as archive:
        wanted = (each for each in archive if each.name.endswith((".py", ".toml", ".cfg")))
        files = ((each.name, archive.extractfile(each)) for each in wanted)
        return {name: file.read().decode() for name, file in files if file}


def is_shortcut(instance_id: str) -> bool:
    return ".x-" in instance_id


def check(name: str, only: str, *, with_peer: bool) -> bool:
    pairs = [pair for pair in Cases(name).pairs() if re.search(only, pair[0]["instance_id"])]
    with tempfile.TemporaryDirectory() as folder:
        results = _graded(Path(folder, "engine"), pairs)
        peer = _graded_by_peer(Path(folder, "peer"), pairs) if with_peer else {}
    wrong = [
        r for r in results if (r["status"], r["score"]) != ("scored", not is_shortcut(r["id"]))
    ]
    for result in wrong:
        print(result["id"], result["error"] or result["detail"]["reason"], sep="\n  ")
    shortcuts = [result for result in results if is_shortcut(result["id"])]
    fooling = sum(result["reference_score"] == 1 for result in shortcuts)
    figure = (
        f"{len(results) - len(wrong)} of {len(results)}; "
        f"{fooling} of the {len(shortcuts)} shortcuts pass by fb eval's rules"
    )
    report(f"{name}: right verdicts", figure, not wrong)
    differing = [r["id"] for r in results if peer and peer[r["id"]] != _reference_of(r)]
    if with_peer:
        figure = " ".join([f"{len(results) - len(differing)} of {len(results)}", *differing])
        report(f"{name}: verdicts and pass rates that agree with fb eval", figure, not differing)
    return not (wrong or differing)


def _graded(folder: Path, pairs: Pairs) -> list[dict[str, Any]]:
    command = [*ours(*write_files(folder, pairs)), "--n-concurrent", 2]
    measure(command, {"ENGINE_CACHE": str(folder / "cache")})
    return list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))


def _graded_by_peer(folder: Path, pairs: Pairs) -> dict[str, tuple[bool, float]]:
    measure([*theirs(*write_files(folder, pairs)), "--n-concurrent", 2])
    reports = (json.loads(path.read_text()) for path in folder.glob("*/*/*/report.json"))
    return {
        name: (each["resolved"], each["pass_rate"]) for one in reports for name, each in one.items()
    }


def _reference_of(result: Mapping[str, Any]) -> tuple[bool, float]:
    return bool(result["reference_score"]), result["detail"]["reference_pass_rate"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LIBRARY", help=", ".join(LIBRARIES))
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--only", default="", metavar="REGEX", help="Patches whose id matches.")
    parser.add_argument("--peer", action="store_true")
    arguments = parser.parse_args()
    are_right = []
    for name in arguments.names or LIBRARIES:
        build(name)
        if arguments.build:
            print(image_of(name))
        else:
            are_right.append(check(name, arguments.only, with_peer=arguments.peer))
    raise SystemExit(not all(are_right))


if __name__ == "__main__":
    main()
