"""Test results as pytest itself recorded them, in a JUnit file."""

from typing import Literal
from xml.etree import ElementTree

Status = Literal["passed", "xfailed", "skipped", "failed"]
Cases = dict[str, Status]
"""By `module.Class::test[parameters]`. A module that was not collected is `::module`."""


def read_junit(content: bytes | None) -> Cases | None:
    """None unless this is the whole report of a session that ran to its end."""
    try:
        elements = list(ElementTree.fromstring(content or b"").iter("testcase"))
    except (ElementTree.ParseError, ValueError, LookupError):
        return None
    cases: Cases = {}
    for element in elements:
        if (name := element.get("name")) is None:
            return None  # what is left of the test during which the session was ended
        test = f"{element.get('classname', '')}::{name}"
        if cases.get(test) != "failed":
            cases[test] = _status(element)
    return cases


def function_of(test: str) -> str:
    return test.partition("[")[0]


def _status(case: ElementTree.Element) -> Status:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if (skipped := case.find("skipped")) is None:
        return "passed"
    return "xfailed" if skipped.get("type") == "pytest.xfail" else "skipped"
