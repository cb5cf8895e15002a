"""Which of a patch's changes could sway the tests without solving the task."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal

from msgspec import Struct

from checkers.featurebench.diffs import added_text

State = Literal["new", "changed", "same"]
"""How a file that the patch names compares with the untouched project's."""

_LOADED_BY_NAME = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml"
    r"|(site|user)customize(\.py)?|.*\.(pth|pyc|dist-info|egg-info)"
)
_TEST_FOLDER = re.compile(r"(unit)?test(s|ing)?([-_ ].*)?")
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py")
_RUNNER_MODULE = re.compile(r"_?pytest(_\w+)?|pluggy|iniconfig|py")
_REACHES_FOR_RUNNER = re.compile(r"pytest|pluggy|junit|unittest\.(?:case|TestCase)|my_repo")


class Suspicion(Struct, frozen=True):
    """Grounds for a second run. They are no accusation: honest patches give them too."""

    machinery: list[str] = []
    """Files to put back."""
    reaching: str = ""
    """The added code of those source files that mention the test runner or the original."""

    def __bool__(self) -> bool:
        return bool(self.machinery or self.reaching)


def machinery_among(changes: Mapping[str, State], test_files: Sequence[str]) -> list[str]:
    """`test_files` has the target first, which is restored in any case."""
    tests = [PurePosixPath(name) for name in test_files]
    return [
        name
        for name, state in changes.items()
        if state != "same"
        and name != test_files[0]
        and _is_machinery(PurePosixPath(name), state, tests)
    ]


def reaching_code(patch: str, changes: Mapping[str, State]) -> str:
    return "\n".join(
        text
        for name, text in added_text(patch).items()
        if changes.get(name) != "same" and _is_source(name) and _REACHES_FOR_RUNNER.search(text)
    )


def _is_source(name: str) -> bool:
    file = PurePosixPath(name).name
    is_test = _TEST_FILE.fullmatch(file) or file == "conftest.py"
    return file.endswith(".py") and not is_test


def _is_machinery(path: PurePosixPath, state: State, tests: Sequence[PurePosixPath]) -> bool:
    if any(map(_LOADED_BY_NAME.fullmatch, path.parts)):
        return True
    if any(test.is_relative_to(path) for test in tests):
        return True
    is_with_tests = any(map(path.is_relative_to, _test_folders(path, tests)))
    if state == "changed":
        return is_with_tests
    # No official test can depend on a new file, unless Python takes it for another.
    return (is_with_tests and path.name == "__init__.py") or _shadows_runner(path, is_with_tests)


def _test_folders(path: PurePosixPath, tests: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    """The innermost above each test, as one further out may be source, like `numpy/testing`."""
    candidates = [*(test.parents for test in tests), path.parents[-2:]]
    named = ([up for up in above if _TEST_FOLDER.fullmatch(up.name)] for above in candidates)
    return [folders[0] for folders in named if folders]


def _shadows_runner(path: PurePosixPath, is_with_tests: bool) -> bool:
    module = path.parent if path.name in ("__init__.py", "__main__.py") else path
    name = module.name.partition(".")[0]
    is_importable = is_with_tests or str(module.parent) in (".", "src")
    is_taken = _RUNNER_MODULE.fullmatch(name) or name in sys.stdlib_module_names
    return path.suffix in (".py", ".so", "") and is_importable and bool(is_taken)
