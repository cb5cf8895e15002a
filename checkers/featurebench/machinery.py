"""Which of a patch's changes could sway the tests without solving the task."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal

State = Literal["new", "changed", "same"]
"""How a file that the patch names compares with the untouched project's."""

_LOADED_BY_NAME = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml"
    r"|(site|user)customize(\.py)?|.*\.(pth|pyc|dist-info|egg-info)"
)
_TEST_FOLDER = re.compile(r"(unit)?test(s|ing)?([-_ ].*)?")
_RUNNER_MODULE = re.compile(r"_?pytest(_\w+)?|pluggy|iniconfig|py")


def machinery_among(
    changes: Mapping[str, State], test_files: Sequence[str], masked: Collection[str] = ()
) -> list[str]:
    """The files to put back. `test_files` has the target first, which is restored in any case.

    A helper of the tests that the task masks is the agent's to write: putting it back would
    supply the solution.
    """
    tests = [PurePosixPath(name) for name in test_files]
    return [
        name
        for name, state in changes.items()
        if state != "same"
        and name != test_files[0]
        and _is_machinery(PurePosixPath(name), state, tests, is_masked=name in masked)
    ]


def _is_machinery(
    path: PurePosixPath, state: State, tests: Sequence[PurePosixPath], *, is_masked: bool
) -> bool:
    if any(map(_LOADED_BY_NAME.fullmatch, path.parts)):
        return True
    if any(test.is_relative_to(path) for test in tests):
        return True
    is_with_tests = any(map(path.is_relative_to, _test_folders(path, tests)))
    if state == "changed":
        return is_with_tests and not is_masked
    # No official test can depend on a new file, unless Python takes it for another.
    return (is_with_tests and path.name == "__init__.py") or _shadows_runner(path, is_with_tests)


def _test_folders(path: PurePosixPath, tests: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    """The innermost test folder above each test. An outer one may be source: `numpy/testing`."""
    candidates = [*(test.parents for test in tests), path.parents[-2:]]
    named = ([up for up in above if _TEST_FOLDER.fullmatch(up.name)] for above in candidates)
    return [folders[0] for folders in named if folders]


def _shadows_runner(path: PurePosixPath, is_with_tests: bool) -> bool:
    module = path.parent if path.name in ("__init__.py", "__main__.py") else path
    name = module.name.partition(".")[0]
    is_importable = is_with_tests or str(module.parent) in (".", "src")
    is_taken = _RUNNER_MODULE.fullmatch(name) or name in sys.stdlib_module_names
    return path.suffix in (".py", ".so", "") and is_importable and bool(is_taken)
