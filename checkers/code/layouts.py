"""Reads a task's tests from a row, as each data set and trainer lays them out."""

import base64
import json
import pickletools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from checkers.code.tasks import Asserts, Calls, Stdin, Task
from checkers.conversations.messages import is_given
from checkers.grading.rows import GROUND_TRUTHS, Fields, Skip, tests_in_ground_truth, values_in
from engine.datasets.rows import fields_present
from engine.errors import InputError

_HOLDERS = (
    *("test", "tests", "test_list", "test_cases", "input_output", "unit_tests"),
    *("verifier_metadata.unit_tests", "verification_info"),
)
_ONLY_FOR_TESTS = (*_HOLDERS, "inputs", "base_input", "public_test_cases", "private_test_cases")
TEST_COLUMNS = (*_ONLY_FOR_TESTS, *GROUND_TRUTHS)
OTHER_COLUMNS = (
    *("entry_point", "fn_name", "outputs", "plus_input", "atol", "metadata", "starter_code"),
    *("canonical_solution", "code", "solutions", "test_imports", "test_setup_code"),
)

_MOST_SOLUTIONS = 3
_MOST_UNPACKED = 2**30
_AROUND_A_STRING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}


def has_tests(fields: Fields) -> bool:
    return bool(_first(fields, *_ONLY_FOR_TESTS) or tests_in_ground_truth(fields))


def task_in(fields: Fields, name: str, prompt: str) -> Task:
    """Raises `Skip` if it has no tests, and `InputError` if they cannot be read."""
    try:
        task = _tests_in(fields, name)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise InputError(f"its tests cannot be read ({type(error).__name__}: {error})") from None
    if task is None:
        raise Skip("the task has no tests")
    is_code = task.function and defines(prompt, task.function) and "```" not in prompt
    start = prompt if is_code and isinstance(fields.get("prompt"), str) else ""
    solutions = list(_solutions(fields, start))[:_MOST_SOLUTIONS]
    if isinstance(task, Calls) and not (task.outputs or solutions):
        raise InputError("has `base_input`, but no `canonical_solution` to give the results")
    return replace(task, start=start, solutions=solutions)


def defines(code: str, function: str, indent: str = "") -> bool:
    """`indent` is a pattern for what may stand before the definition."""
    name = re.escape(re.split(r"\W", function)[0])
    return bool(re.search(rf"^{indent}(?:(?:async )?def|class) +{name}\b", code, re.MULTILINE))


def _tests_in(fields: Fields, name: str) -> Task | None:
    function = _first(fields, "entry_point", "fn_name") or ""
    if is_given(fields.get("base_input")):
        return _from_evalplus(fields, name, function)
    if _first(fields, "public_test_cases", "private_test_cases"):
        cases = [
            *_unpacked(fields.get("public_test_cases")),
            *_unpacked(fields.get("private_test_cases")),
        ]
        return _from_value(cases, _parsed(fields.get("metadata") or {}).get("func_name") or "")
    if tests := _first(fields, *_HOLDERS) or tests_in_ground_truth(fields):
        task = _from_value(_parsed(tests), function)
    elif is_given(fields.get("inputs")):
        task = _from_value({key: _parsed(fields[key]) for key in ("inputs", "outputs")}, function)
    elif values_in(fields, TEST_COLUMNS):
        return None
    else:
        raise InputError(
            f"missing the field `tests`{fields_present(fields)}; name another with "
            "--columns tests=NAME"
        )
    if isinstance(task, Asserts):
        setup = [*_parsed(_first(fields, "test_imports") or []), _first(fields, "test_setup_code")]
        return replace(task, tests="\n".join([*filter(None, setup), task.tests]))
    return task


def _from_evalplus(fields: Fields, name: str, function: str) -> Calls:
    base, plus = _parsed(fields["base_input"]), _parsed(_first(fields, "plus_input") or [])
    return Calls(
        function=function or fields["entry_point"],
        inputs=json.dumps([*base, *plus]),
        name=name,
        tolerance=float(_first(fields, "atol") or 0),
        base=len(base),
    )


def _from_value(tests: Any, function: str) -> Task | None:
    if not tests:
        return None
    if isinstance(tests, str):
        return Asserts(function=function, tests=tests) if tests.strip() else None
    if isinstance(tests, Mapping):
        return _from_mapping(tests, tests.get("fn_name") or function)
    if all(isinstance(test, str) for test in tests):
        return _from_value("\n".join(test.strip() for test in tests), function)
    function = tests[0].get("fn_name") or function
    inputs, outputs = [test["input"] for test in tests], [test["output"] for test in tests]
    if function:
        return _calls(function, inputs, outputs)
    # Here a list holds alternatives, where in APPS's own layout it holds lines.
    accepted = [
        list(map(_text, each)) if isinstance(each, list) else [_text(each)] for each in outputs
    ]
    return Stdin(inputs=list(map(_text, inputs)), outputs=accepted)


def _from_mapping(tests: Fields, function: str) -> Task | None:
    if (language := tests.get("language") or "python").lower() not in ("python", "python3"):
        raise Skip(f"the task is in {language}, and only Python is run")
    if "inputs" not in tests:
        name = next((n for n in ("assert_case", "functional") if n in tests), "test_cases")
        return _from_value(_parsed(tests[name]), function)
    inputs, outputs = tests["inputs"], tests["outputs"]
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise InputError("`inputs` and `outputs` must be lists, with one entry for each test")
    if len(inputs) != len(outputs):
        raise Skip("the task's inputs and outputs differ in number")
    if not inputs:
        return None
    if function:
        return _calls(function, inputs, outputs)
    return Stdin(inputs=list(map(_text, inputs)), outputs=[[_text(each)] for each in outputs])


def _calls(function: str, inputs: list[Any], outputs: list[Any]) -> Calls:
    if all(isinstance(each, str) for each in inputs):  # LiveCodeBench: a line for each argument
        inputs = [[_decoded(line) for line in each.split("\n") if line.strip()] for each in inputs]
        accepted = [[_decoded(each) if isinstance(each, str) else each] for each in outputs]
    elif all(isinstance(each, list) and len(each) == 1 for each in outputs):
        accepted = [[each[0], each] for each in outputs]  # APPS wraps some tasks' values in a list
    else:
        accepted = [[each] for each in outputs]
    if not all(isinstance(each, list | tuple) for each in inputs):
        raise InputError("each of a function's `inputs` must be the list of its arguments")
    return Calls(function=function, inputs=json.dumps(inputs), outputs=json.dumps(accepted))


def _solutions(fields: Fields, start: str) -> Iterator[str]:
    if canonical := _first(fields, "canonical_solution"):
        yield start + canonical
    elif "test_list" in fields and (code := _first(fields, "code")):
        yield code
    elif isinstance(listed := _parsed(fields.get("solutions")), list):
        yield from (each for each in listed if isinstance(each, str))


def _first(fields: Fields, *names: str) -> Any:
    return next(filter(is_given, values_in(fields, names)), None)


def _parsed(value: Any) -> Any:
    """Tables and many data sets hold lists and objects as JSON in a text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return _decoded(value)
        except ValueError as error:
            raise InputError(f"{value[:40]!r} is not valid JSON ({error})") from None
    return value


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # a few of APPS's tasks have one, which must not end the run
        raise Skip("the task's tests have an integer that is too long for Python to read") from None


def _text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _unpacked(cases: Any) -> list[Any]:
    """LiveCodeBench packs JSON in a pickle, which is taken apart here and never run."""
    if not isinstance(cases := _parsed(cases if is_given(cases) else []), str):
        return list(cases)
    packed = zlib.decompressobj().decompress(base64.b64decode(cases), _MOST_UNPACKED)
    parts = [
        (op.name, v) for op, v, _ in pickletools.genops(packed) if op.name not in _AROUND_A_STRING
    ]
    match parts:
        case [(kind, str(text))] if "UNICODE" in kind:
            return list(json.loads(text))
    raise InputError("`private_test_cases` holds a pickle of something other than a text")
