"""A task's tests, in the three forms to which every layout is brought."""

from msgspec import Struct


class _Task(Struct, frozen=True, kw_only=True, tag=True):
    start: str = ""
    """The code that the prompt consists of, and that a response may continue."""
    function: str = ""
    solutions: list[str] = []
    """The task's own, as whole programs. One of them must pass."""


class Asserts(_Task, frozen=True, kw_only=True):
    tests: str


class Calls(_Task, frozen=True, kw_only=True):
    """Values are kept as JSON, which only the sandbox needs to read."""

    inputs: str
    outputs: str = ""
    """The values that each test accepts. Without them, the first solution gives the results."""
    name: str = ""
    tolerance: float = 0.0
    base: int = 0
    """How many of the tests come from the set that EvalPlus has added to."""


class Stdin(_Task, frozen=True, kw_only=True):
    inputs: list[str]
    outputs: list[list[str]]
    """The texts that each test accepts."""


Task = Asserts | Calls | Stdin
