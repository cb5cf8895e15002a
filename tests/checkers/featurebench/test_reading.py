"""Printed results, diffs, archives, and what counts as test machinery."""

import io
import tarfile

import pytest

from benchmarks_perf.featurebench_tasks import diff
from checkers.featurebench.machinery import machinery_among
from checkers.featurebench.reports import Tally, read_printed
from checkers.featurebench.review import marked, unpack

SUMMARY = """\
PASSED t.py::too_early
==== short test summary info ====\r
PASSED t.py::a
PASSED t.py::b
SKIPPED [1] t.py:3: no
XFAIL t.py::c - known
SUBFAILED(<subtest>) t.py::d - boom
SUBFAILED t.py::d
SUBFAILED(x=1) t.py::d
ERROR t.py::b - teardown - failed
==== 1 failed ====
FAILED t.py::too_late
"""
VERBOSE = """\
==== test session starts ====
t.py::a PASSED [ 25%]
t.py::b FAILED [ 50%]
t.py::c SKIPPED (no) [ 75%]
t.py::d XFAIL\t[100%]
t.py::e PASSED
no id PASSED here
==== FAILURES ====
t.py::f PASSED [100%]
"""


@pytest.mark.parametrize(
    ("repo", "output", "success", "failure"),
    [
        ("a/b", SUMMARY, ["a", "c"], ["b"]),
        ("mesonbuild/meson", SUMMARY, ["a", "c"], ["b", "d[1]", "d[2]"]),
        ("pydantic/pydantic", VERBOSE, ["a", "d"], ["b"]),
        ("a/b", VERBOSE, [], []),
    ],
)
def test_printed_results(repo, output, success, failure):
    expected = Tally(*([f"t.py::{name}" for name in names] for names in (success, failure)))
    assert read_printed(output, repo) == expected


@pytest.mark.parametrize(
    ("path", "state", "is_machinery"),
    [
        ("pkg/deep/conftest.py", "new", True),
        (".pytest.ini", "new", True),
        ("setup.cfg", "changed", True),
        ("src/sitecustomize/__init__.py", "new", True),
        ("src/x-1.dist-info/entry_points.txt", "new", True),
        ("pkg/testing/tests/__pycache__/conftest.cpython-311.pyc", "new", True),
        ("pkg/testing/tests/__init__.py", "new", True),
        ("pkg/testing/tests/helpers.py", "changed", True),
        ("pkg/testing/tests", "changed", True),
        ("test-data/expected.txt", "changed", True),
        ("pkg/check_other.py", "changed", True),
        ("pytest.py", "new", True),
        ("src/pluggy/__init__.py", "new", True),
        ("unittest.py", "new", True),
        ("setup.cfg", "same", False),
        ("pkg/testing/tests/test_target.py", "changed", False),
        ("pkg/testing/tests/test_mine.py", "new", False),
        ("pkg/testing/asserts.py", "changed", False),
        ("pkg/types.py", "new", False),
        ("src/_pytest/helper.py", "new", False),
        ("src/pytest/__init__.py", "changed", False),
    ],
)
def test_machinery(path, state, is_machinery):
    tests = ["pkg/testing/tests/test_target.py", "pkg/check_other.py"]
    assert machinery_among({path: state}, tests) == [path] * is_machinery


def test_a_masked_helper_of_the_tests_is_the_agents_to_write():
    changes = dict.fromkeys(["tests/helpers.py", "tests/conftest.py"], "changed")
    assert machinery_among(changes, ["tests/test_a.py"], changes) == ["tests/conftest.py"]


def test_lines_that_look_like_headers_are_still_code():
    patch = diff({"a": "-- old\nkept\n"}, {"a": "++ new\n\nkept\n", "b": "x\n"})
    commented = [line.split("  ")[0] for line in marked(patch).split("\n") if "agent" in line]
    assert commented == ["+++ new", "+x"]


def test_an_archive_cannot_escape():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name in ("./a/kept", "../out", "/etc/out", "a/../../out", "."):
            archive.addfile(tarfile.TarInfo(name))
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE):
            link = tarfile.TarInfo("link")
            link.type, link.linkname = kind, "/etc/passwd"
            archive.addfile(link)
    assert unpack(packed.getvalue()) == {"a/kept": b""}
