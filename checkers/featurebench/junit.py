"""Test results as pytest itself recorded them, in a JUnit file."""

import re
from collections.abc import Collection
from typing import Literal
from xml.etree import ElementTree

from msgspec import Struct

Status = Literal["passed", "xfailed", "skipped", "failed"]

_LONGEST_MESSAGE = 300
_ERROR_LINE = re.compile(r"^(?:E +|ERROR: |(?=[\w.]+(?:Error|Exception)\b))(\S.*)", re.MULTILINE)
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception|Exit)\b")
_SYNTAX_ERROR = re.compile(r"(Syntax|Indentation|Tab)Error\b")
_PLACE = re.compile(r'File "(?:/testbed/)?(.+?)", line (\d+)')


class Case(Struct, frozen=True, array_like=True):
    status: Status
    message: str = ""
    witness: str = ""
    """What `inside/witness.py` saw of the test's function."""


Cases = dict[str, Case]
"""By `module.Class::test[parameters]`. A module that was not collected is `::module`."""


def read_junit(content: bytes | None) -> Cases | None:
    """Each test's result, or `None` unless this is the whole report of a finished session."""
    try:
        elements = list(ElementTree.fromstring(content or b"").iter("testcase"))
    except (ElementTree.ParseError, ValueError, LookupError):
        return None
    cases: Cases = {}
    for element in elements:
        if (name := element.get("name")) is None:
            return None  # what is left of the test during which the session was ended
        test = f"{element.get('classname', '')}::{name}"
        if test not in cases or cases[test].status != "failed":
            cases[test] = _case(element)
    return cases


def having(cases: Cases | None, statuses: Collection[Status]) -> list[str]:
    return [test for test, case in (cases or {}).items() if case.status in statuses]


def function_of(test: str) -> str:
    return test.partition("[")[0]


def last_error(output: str) -> str:
    """The exception that a traceback ends in, with the place of a syntax error. It may be empty."""
    lines = [line.strip() for line in _ERROR_LINE.findall(output)]
    error: str = next(filter(_EXCEPTION.match, reversed(lines)), lines[-1] if lines else "")
    if _SYNTAX_ERROR.match(error) and (places := _PLACE.findall(output)):
        error += " ({}, line {})".format(*places[-1])
    return error[:_LONGEST_MESSAGE]


def _case(element: ElementTree.Element) -> Case:
    for failure in (*element.findall("failure"), *element.findall("error")):
        message = failure.get("message", "")
        if message == "collection failure" or _SYNTAX_ERROR.match(message):
            message = last_error(failure.text or "") or message
        return Case("failed", _first_line(message))
    if (skipped := element.find("skipped")) is not None:
        status: Status = "xfailed" if skipped.get("type") == "pytest.xfail" else "skipped"
        return Case(status, _first_line(skipped.get("message", "")))
    seen = element.findall("properties/property[@name='engine_witness']")
    return Case("passed", witness=seen[-1].get("value", "") if seen else "")


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:_LONGEST_MESSAGE]
