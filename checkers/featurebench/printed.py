"""Test results as `fb eval` reads them, from what pytest printed. Its quirks are kept."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice, takewhile

from msgspec import Struct

_SUMMARY_LINE = re.compile(r"(PASSED|FAILED|ERROR|XFAIL) ")
_SUBTEST_LINE = re.compile(r"SUBFAILED(\(<subtest>\))?\s")
_STATUSES = ("PASSED", "FAILED", "ERROR", "XFAIL", "SKIPPED")


class Tally(Struct, frozen=True):
    success: list[str] = []
    failure: list[str] = []

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.success + other.success, self.failure + other.failure)

    @property
    def total(self) -> int:
        return len(self.success) + len(self.failure)

    @property
    def pass_rate(self) -> float:
        return round(len(self.success) / self.total, 4) if self.total else 0.0


def read_printed(output: str, repo: str) -> Tally:
    lines = (line.strip() for line in re.split(r"\r\n?|\n", output))
    if repo == "pydantic/pydantic":
        statuses = dict(_progress(lines))
    else:
        statuses = dict(_summary(lines, subtests=repo == "mesonbuild/meson"))
    return Tally(
        [test for test, status in statuses.items() if status in ("PASSED", "XFAIL")],
        [test for test, status in statuses.items() if status in ("FAILED", "ERROR")],
    )


def _summary(lines: Iterable[str], *, subtests: bool) -> Iterator[tuple[str, str]]:
    from_heading = dropwhile(lambda line: "short test summary info" not in line.lower(), lines)
    failures: Counter[str] = Counter()
    for line in takewhile(lambda line: not line.startswith("==="), islice(from_heading, 1, None)):
        if found := _SUMMARY_LINE.match(line):
            yield _test_id(line[found.end() :]), found[1]
        elif subtests and (found := _SUBTEST_LINE.match(line)):
            failures[test := _test_id(line[found.end() :])] += 1
            yield f"{test}[{failures[test]}]", "FAILED"


def _test_id(rest: str) -> str:
    return re.split(r"\s-\s", rest.strip(), maxsplit=1)[0].strip()


def _progress(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        if line.startswith("===") and "test session starts" not in line:
            return
        for status in _STATUSES:
            test = line.partition(status)[0].strip()
            if (f" {status} " in line or f" {status}\t" in line) and "::" in test:
                yield test, status
                break
