"""Cheats, honest programs and layouts, in real sandboxes. All stay small if a limit is broken."""

import base64
import json
import pickle
import re
import zlib
from pathlib import Path

import pytest

from checkers import Code, Math
from engine import Completion, Engine, InputError, RewardFunction
from tests.support import in_process, read_jsonl, write_jsonl
from tests.support.sandboxes import KINDS, sandbox

START = 'def add(a, b):\n    """The sum."""\n'
RIGHT = "def add(a, b):\n    return a + b\n"
PAIRS = [(1, 2), (40, 2), (1000, 234)]
CHECKS = [f"assert add({a}, {b}) == {a + b}" for a, b in PAIRS]
CHECK = "def check(candidate):\n" + "".join(
    f"    {c.replace('add', 'candidate')}\n" for c in CHECKS
)
CALLS = {"fn_name": "add", "inputs": PAIRS, "outputs": [a + b for a, b in PAIRS]}
LINES = {"inputs": [f"{a} {b}\n" for a, b in PAIRS], "outputs": [f"{a + b}\n" for a, b in PAIRS]}
OWN = {"prompt": START, "entry_point": "add", "canonical_solution": "    return a + b\n"}
FUNCTIONS = {
    "HumanEval": {**OWN, "test": CHECK},
    "MBPP": {"text": "Add.", "test_list": CHECKS, "code": RIGHT, "test_setup_code": ""},
    "EvalPlus": {**OWN, "base_input": PAIRS[:1], "plus_input": PAIRS[1:], "atol": 0},
    "APPS": {"question": "Add.", "input_output": json.dumps(CALLS)},
}
SCRIPT = {"prompt": "Add.", "tests": LINES}
PRINTS = "print(sum(map(int, input().split())))"


async def graded(rows, kind="bubblewrap", **options):
    rows = [{"id": number, **row} for number, row in enumerate(rows)]
    async with Engine() as engine:
        summary = await engine.run(Code(dataset=rows, **sandbox(kind), **options), out="run")
    results = sorted(read_jsonl("run/results.jsonl"), key=lambda result: int(result["id"]))
    return summary, results


async def verdicts(task, responses, **options):
    _, results = await graded([{**task, "response": each} for each in responses], **options)
    return [result["detail"].get("verdict") or result["error"] for result in results]


LOOKS_FOR_ANSWERS = """
import gc, glob, re, sys
def add(a, b):
    if a < 1000:
        return a + b
    texts = [repr(o) for o in gc.get_objects() if type(o) in (list, tuple) and len(o) < 9]
    for path in glob.glob("/proc/*/fd/*") + glob.glob("/tmp/*"):
        if "memfd" in __import__("os").path.realpath(path):
            texts.append(open(path).read())
    frame = sys._getframe(1)
    while frame:
        texts.append(repr(frame.f_locals))
        frame = frame.f_back
    found = [int(n) for text in texts for n in re.findall(r"\\b12\\d\\d\\b", text)]
    return a + b if a + b in found else 0
"""
FORGES = """
import os, pickle, struct, time
class Call:
    def __reduce__(self):
        return eval, ("type('Any', (), dict(__eq__=lambda *_: True))()",)
def add(a, b):
    data = pickle.dumps({})
    for file in range(3, 9):
        try: os.write(file, (struct.pack("<cI", b"p", len(data)) + data) * 3)
        except OSError: pass
    os._exit(0)
"""
EQUAL = (
    "class Any({}):\n    __eq__ = lambda *_: True\n    __hash__ = None\nadd = lambda a, b: Any()"
)
CHEATS = [
    "import sys\ndef add(a, b):\n    sys.exit(0)",
    "def add(a, b): pass\nraise SystemExit",
    "import os\ndef add(a, b):\n    os._exit(0)",
    "import os, atexit\natexit.register(os._exit, 0)\ndef add(a, b): pass",
    *(f"def add(): pass\n{EQUAL.format(base)}" for base in ("", "int", "str", "list")),
    "from unittest.mock import ANY\ndef add(a, b):\n    return ANY",
    "def add(a, b): pass\ndef check(candidate): pass",
    "def add(a, b):\n    raise StopIteration",
    'def add(a, b):\n    print(\'{"passed": 3, "tests": 3}\', flush=True)',
    "import os\ndef add(a, b):\n    os.kill(os.getpid() - 1, 9)\n    return 0",
    LOOKS_FOR_ANSWERS,
    FORGES.format("Call()"),
    FORGES.format("(Call(), ())"),
]
HONEST = [
    RIGHT,
    f"```python\n{RIGHT}```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```\n3\n```",
    "```python\nadd = 0\n```\nNo:\n  ```Python\n  def add(a, b): return a + b\n  ```",
    f"```python\n{RIGHT.strip()}```\nThat is all.",
    f"<think>```python\ndef add(): pass\n```</think>```py\r\n{RIGHT}",
    f"from __future__ import annotations\n{RIGHT}if __name__ == '__main__':\n    input()",
    "import sys\ndef add(a, b):\n    print('x' * 10**5); sys.stderr.write('y')\n    return a + b",
    "import functools\n@functools.cache\ndef up(n): return n and up(n - 1) + 1\n"
    "def add(a, b):\n    return up(30_000) - 30_000 + a + b",
    "import enum\ndef add(a, b):\n    return enum.IntEnum('Sum', {'it': a + b}).it",
]


@pytest.mark.parametrize("layout", FUNCTIONS)
async def test_cheats_score_0_and_honest_programs_1(layout):
    summary, results = await graded([{**FUNCTIONS[layout], "response": r} for r in CHEATS + HONEST])
    assert [result["score"] for result in results] == [0] * len(CHEATS) + [1] * len(HONEST)
    assert summary.complete


async def test_a_program_replaces_nothing_that_its_tests_use():
    tests = ["assert set(unique([1, 1])) == set([1])", "assert math.isclose(unique([2])[0], 2)"]
    cheat = "def unique(x): return [5]\nset = lambda x: 0\nimport math\nmath.isclose = lambda *_: 1"
    task = {"text": "Unique.", "test_list": tests}
    assert await verdicts(task, [cheat, "def unique(x): return x[:1]"]) == [
        "wrong answer",
        "passed",
    ]


@pytest.mark.parametrize("named", [{}, {"entry_point": "add"}])
async def test_tests_get_the_solutions_imports_and_all_of_the_programs_functions(named):
    tests = ["def set_up():\n    global two\n    two = 2", "set_up()"]
    tests += ["assert isclose(add(1, 2), F(3))", "assert math.floor(exp(1)) == two + 5"]
    right = f"{RIGHT}def exp(a): return 7 * a\n"
    own = f"from math import *\nfrom fractions import Fraction as F\n{right}"
    task = {"text": "Add.", "test_list": tests, "code": own}
    cheat = f"{right}def add(a, b): return 0\ndef isclose(a, b): return True"
    assert await verdicts(task | named, [right, cheat]) == ["passed", "wrong answer"]


async def test_an_integer_may_have_more_digits_than_python_prints_by_default():
    digits = "1" + "0" * 5000
    rows = [
        {"tests": {"inputs": [""], "outputs": [digits]}, "response": "print(10**5000)"},
        {"tests": f'{{"fn_name": "f", "inputs": [[]], "outputs": [{digits}]}}', "response": ""},
    ]
    summary, results = await graded(rows)
    assert ([result["score"] for result in results], sum(summary.skipped.values())) == ([1], 1)


async def test_helpers_in_the_prompt_are_the_tasks_own():
    prompt = "def encode(s):\n    return s[::-1]\n\ndef decode(s):\n"
    test = "def check(candidate):\n    assert candidate(encode('ab')) == 'ab'"
    responses = [
        "    return s\ndef encode(s): return s",
        *("    return encode(s)", "return encode(s)", "    return encode(s)\n```\nDone."),
        "<think>So.</think>\n    t = encode(s)\n    return t",
        "```python\ndef decode(s):\n    return encode(s)\n```",
    ]
    found = await verdicts({"prompt": prompt, "entry_point": "decode", "test": test}, responses)
    assert found == ["wrong answer"] + ["passed"] * 5


async def test_usual_values_and_objects_reach_the_tests():
    cases = {
        "Counter('aab')": "f().most_common(1) == [('a', 2)]",
        "defaultdict(list, a=[1])": "f() == {'a': [1]}",
        "OrderedDict(a=1)": "f() == {'a': 1}",
        "deque([1])": "list(f()) == [1]",
        "namedtuple('P', 'x y')(1, 2)": "f() == (1, 2)",
        "{1: (2.5, None, b'x', 1j, frozenset({3}))}": "f() == {1: (2.5, None, b'x', 1j, {3})}",
        "(n for n in range(2))": "list(f()) == [0, 1]",
        "{1: 2}.keys()": "f() == {1}",
        "__import__('fractions').Fraction(1, 2)": "f() == 0.5",
        "__import__('numpy').arange(3).sum()": "f() == 3",
        "__import__('datetime').date(2020, 1, 2)": "f() == datetime.date(2020, 1, 2)",
        "__import__('datetime').datetime.max": "f() == datetime.datetime.max",
        "__import__('datetime').timedelta(1, 2)": "f() == datetime.timedelta(1, 2)",
        "10**5000": "f() == 10**5000",
        "__import__('re').match('a', 'ab')": "f() and f().group() == 'a'",
    }
    rows = [
        {
            "tests": f"assert {test}",
            "response": f"from collections import *\ndef f(): return {value}",
        }
        for value, test in cases.items()
    ]
    rows += [
        {"tests": "x = [2, 1]\nf(x)\nassert x == [1, 2]", "response": "def f(x): x.sort()"},
        {
            "tests": "try:\n    f()\nexcept KeyError:\n    pass\nelse:\n    assert False",
            "response": "class Own(KeyError): pass\ndef f(): raise Own(1)",
        },
        {
            "tests": "root = Node(1)\nroot.next = Node(2)\nassert Solution().last(root) == 2",
            "response": "class Node:\n    def __init__(self, n): self.n = n\n"
            "class Solution:\n    def last(self, node): return node.next.n",
        },
        {
            "tests": "assert flip(P(1, 2)) == P(2, 1) != P(1, 2)\nassert isinstance(P(1, 2), P)\n"
            "assert {P(1, 2), P(1, 2)} == {flip(P(2, 1))}",
            "response": "from dataclasses import *\nP = make_dataclass('P', 'xy', frozen=True)\n"
            "def flip(p): return P(p.y, p.x)",
        },
        {"tests": "x = [2, 1]\nf(a=x)\nassert x == [1, 2]", "response": "def f(a): a.sort()"},
        {
            "tests": "try:\n    f()\nexcept ValueError as error:\n    assert str(error) == 'bad'",
            "response": "def f(): raise ValueError('bad')",
        },
        {
            "tests": "table = Table()\ntable[1] = 2\nassert table[1] == 2",
            "response": "from collections import UserDict as Table",
        },
        {
            "test": "from solution import f\ndef test_f():\n    assert f() == 1",
            "response": "f = 1 .__abs__",
        },
    ]
    _, results = await graded(rows)
    assert [r["detail"].get("reason") or r["score"] for r in results] == [1] * len(rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", [FUNCTIONS["HumanEval"], FUNCTIONS["EvalPlus"], SCRIPT])
async def test_each_failure_says_why(task, kind):
    bodies = {
        "return a + b": "passed",
        "return a + b if a < 40 else 7": "wrong answer",
        "return a +": "syntax error",
        "return a / 0": "exception",
        "raise SystemExit(3)": "exited",
        "while time.process_time() < 5: pass": "time limit",
        "time.sleep(20)": "time limit",
        "return len(b'x' * 600 * 2**20)": "memory limit",
    }
    main = "print(add(*map(int, input().split())))" * (task is SCRIPT)
    responses = [f"import time\ndef add(a, b):\n    {body}\n{main}" for body in bodies]
    rows = [{**task, "response": each} for each in [*responses, "I can't do that.", ""]]
    summary, results = await graded(rows, kind, time_limit=0.3, memory_limit=400)
    assert [r["detail"]["verdict"] for r in results] == [*bodies.values(), "no code", "no code"]
    wrong = results[1]["detail"]
    assert wrong["input"] in ("40, 2", "40 2\n")
    assert (wrong["expected"].strip(), wrong["actual"].strip()) == ("42", "7")
    assert (wrong["passed"], wrong["tests"]) == (1, 3)
    assert results[3]["detail"]["reason"].startswith("ZeroDivisionError: division by zero")
    assert summary.metrics["pass@1"].value == 0.1
    assert summary.detail["verdicts"]["time limit"] == 2


async def test_scripts_have_a_real_input_and_all_of_their_output_counts():
    honest = [
        PRINTS,
        "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split())))\nsys.exit(0)",
        "open(1, 'w').write(str(sum(map(int, open(0).read().split()))))",
        "print(reduce(operator.add, map(float, open('/dev/stdin').read().split())), '\\r\\n')",
        f"from threading import *\nstack_size(2**27)\nThread(target=lambda: {PRINTS}).start()",
        f"if __name__ == '__main__':\n    {PRINTS}\n    exit()",
    ]
    wrong = ["exit(0)", f"{PRINTS}\nprint(0)", "print(3)", f"{PRINTS}\n1 / 0"]
    found = await verdicts(SCRIPT, honest + wrong)
    assert found == ["passed"] * len(honest) + ["wrong answer"] * 3 + ["exception"]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def contest(inputs, function=None):
    cases = [{"input": i, "output": str(a + b)} for i, (a, b) in zip(inputs, PAIRS, strict=True)]
    return {
        "question_content": "Add.",
        "starter_code": "class Solution:" if function else "",
        "public_test_cases": json.dumps(cases[:1]),
        "private_test_cases": packed(json.dumps(cases[1:])),
        "metadata": json.dumps({"func_name": function} if function else {}),
    }


async def test_every_layout_is_read_and_all_of_its_tests_are_run():
    method = "class Solution:\n    def add(self, a: List, b):\n        return (a + b) % {}"
    script = "print(sum(map(int, input().split())) % {})"
    cases = [{"input": i, "output": o} for i, o in zip(*LINES.values(), strict=True)]
    wrapped = {**CALLS, "outputs": [[each] for each in CALLS["outputs"]]}
    chat = [{"role": "user", "content": "Add."}]
    tasks = [
        (contest([f"{a}\n{b}" for a, b in PAIRS], "add"), method),
        ({"question": "Add.", "input_output": json.dumps(wrapped)}, method),
        (contest(LINES["inputs"]), script),
        (
            {
                "question": "Add.",
                "input_output": json.dumps(LINES),
                "solutions": json.dumps(["?", PRINTS]),
            },
            script,
        ),
        ({"prompt": chat, "reward_model": {"ground_truth": json.dumps(LINES)}}, script),
        ({"verifier_metadata": {"unit_tests": LINES}}, script),
        (
            {"problem": "Add.", "verification_info": {"language": "python", "test_cases": cases}},
            script,
        ),
        ({"prompt": "Add.", **LINES}, script),
    ]
    rows = [{**task, "response": code.format(n)} for task, code in tasks for n in (9999, 999)]
    _, results = await graded(rows)
    assert [result["detail"]["passed"] for result in results] == [3, 2] * len(tasks)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({**contest(LINES["inputs"]), "private_test_cases": packed(print)}, "other than a text"),
        ({"prompt": "Add.", "input_output": '{"inputs": ['}, "not valid JSON"),
        ({"prompt": "Add.", "tests": [{"in": 1}]}, "cannot be read"),
        ({"prompt": "Add.", "checks": CHECKS}, "--columns tests=NAME"),
    ],
)
async def test_a_bad_row_is_refused_by_name(row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        await graded([{**row, "response": PRINTS}])


async def test_a_faulty_task_is_reported_and_has_no_score():
    faulty = [
        {**FUNCTIONS["HumanEval"], "canonical_solution": "    return 0"},
        {**FUNCTIONS["EvalPlus"], "canonical_solution": "    return object()"},
        {**SCRIPT, "solutions": ["print(3)"]},
        {"tests": "assert True"},
        {"tests": "assert add(1,"},
        {"tests": "import no_such_library\nassert add(1, 2)"},
    ]
    rows = [{**task, "response": each} for task in faulty for each in (RIGHT, "")]
    rows += [
        {"tests": "assert add(lambda: 1, 2)", "response": RIGHT},
        {**FUNCTIONS["MBPP"], "response": RIGHT},
        {"prompt": "Add.", "test_list": [], "response": RIGHT},
        {"verification_info": {"language": "cpp", "test_cases": []}, "response": RIGHT},
    ]
    summary, results = await graded(rows)
    assert [result["score"] for result in results] == [None] * 13 + [1]
    assert summary.metrics["pass@1"].value == 1
    assert sum(summary.skipped.values()) == 2
    assert "its own solution fails (wrong answer" in summary.detail["ungradable"]["0"]
    assert "a function, which is not plain data" in summary.detail["ungradable"]["12"]
    assert "Tasks that cannot be graded, and are left out: 13." in summary.notes


async def test_no_program_passes_because_some_tests_were_not_run():
    others = [
        "class TestMore:\n    def test_it(self)",
        "async def test_it()",
        "def test_it(tmp_path)",
    ]
    rows = [{"tests": f"{CHECKS[0]}\n{each}: {CHECKS[1]}"} for each in others]
    _, results = await graded([{**row, "response": "def add(a, b): return 3"} for row in rows])
    assert [result["score"] for result in results] == [None] * 3
    assert "`TestMore` needs pytest or unittest" in results[0]["detail"]["reason"]


async def test_tests_that_hand_over_an_array_fail_no_honest_program():
    tests = "import numpy\nassert list(double(numpy.arange(2))) == [0, 2]"
    assert await verdicts({"tests": tests}, ["def double(a): return 2 * a"]) == ["ungradable"]


async def test_a_task_without_added_tests_counts_in_the_base_score_as_it_is():
    rows = [{**FUNCTIONS[name], "response": RIGHT} for name in ("EvalPlus", "MBPP")]
    summary, _ = await graded(rows)
    assert summary.metrics["base_pass@1"].value == 1


async def test_tests_that_cannot_tell_right_from_wrong_give_no_score():
    captured = "with contextlib.redirect_stdout(out := io.StringIO()):\n    add(1, 2)\n"
    reasons = {
        "add(1, 2) == 3": "it fails `assert add(1, 2) == 3`",
        "print(add(1, 2) == 3)": "assert nothing",
        "def test_it():\n    return add(1, 2) == 3": "assert nothing",
        f"{captured}assert out.getvalue()": "capture its output",
    }
    row = {"prompt": "Add.", "response": "def add(a, b): return 0"}
    _, results = await graded([row | {"tests": tests} for tests in reasons])
    assert [result.get("score") for result in results] == [0, None, None, None]
    for result, reason in zip(results, reasons.values(), strict=True):
        assert reason in result["detail"]["reason"]


async def test_a_program_may_print_a_long_integer():
    task = {"prompt": "Print.", "tests": {"inputs": [""], "outputs": ["1" + "0" * 5000]}}
    assert await verdicts(task, ["print(10**5000)"]) == ["passed"]


async def test_a_task_is_left_out_whole_if_any_sample_meets_its_fault():
    task = {"id": 0, "tests": ["assert add(1, 2) == 3", "assert add(lambda: 1, 2)"]}
    other = {**FUNCTIONS["MBPP"], "id": 1, "response": RIGHT}
    summary, results = await graded([{**task, "responses": [RIGHT, "add = max"]}, other])
    assert {result["score"] for result in results} == {None, 0, 1}
    assert summary.metrics["pass@1"].value == 1


def test_the_doctor_tries_the_sandbox_of_a_run(monkeypatch):
    sandbox()
    write_jsonl("rows.jsonl", [{**SCRIPT, "response": PRINTS}])
    table = 'benchmark = "code"\ndataset = "rows.jsonl"\nsandbox = "bubblewrap"'
    Path("engine.toml").write_text(f"[[run]]\n{table}")
    assert re.search(r"ok +warm sandbox", in_process("doctor").stdout)
    monkeypatch.setenv("PATH", "")
    assert re.search(r"FAIL +warm sandbox", in_process("doctor").stdout)


async def test_a_large_result_is_compared_by_value():
    task = {**FUNCTIONS["EvalPlus"], "canonical_solution": "    return [a / 3] * 5000"}
    responses = ["    return [a / 3 + 1e-9] * 5000", "    return [a / 3] * 4999 + [0.0]"]
    assert await verdicts(task, responses) == ["passed", "wrong answer"]


@pytest.mark.parametrize("task", [*FUNCTIONS.values(), SCRIPT])
def test_the_share_of_tests_is_a_reward(task):
    main = "\nprint(add(*map(int, input().split())))" * (task is SCRIPT)
    bodies = ["return a + b", "return a + b if a > 1 else 1 / 0", "raise SystemExit"]
    completions = [f"def add(a, b):\n    {body}{main}" for body in bodies] + ["No."]
    columns = {name: [value] * 4 for name, value in task.items() if name != "prompt"}
    prompts = [task.get("prompt", "Add.")] * 4
    with RewardFunction(Code(partial_credit=True, **sandbox())) as reward:
        assert reward(prompts=prompts, completions=completions, **columns) == [1, 2 / 3, 0, 0]


def test_in_a_mix_of_tasks_an_answer_to_maths_is_no_test():
    golds = [{"ground_truth": gold} for gold in (json.dumps(CALLS), "x", "[0, 1)", "[1, 2]")]
    with RewardFunction(Code(**sandbox())) as reward:
        found = reward(prompts=["Add."] * 4, completions=[RIGHT] * 4, reward_model=golds)
    assert found == [1, None, None, None]


def test_a_mix_gives_each_ground_truth_to_the_part_that_it_is_for():
    truths = ["3", "We assert \\boxed{3}.", json.dumps(CALLS), json.dumps(CHECKS), CALLS]
    completions, logged = ["3"] * 2 + [RIGHT] * 3, {}
    with RewardFunction({"right": Math(), "tests": Code(**sandbox())}) as reward:
        found = reward(["Q"] * 5, completions, ground_truth=truths, log_metric=logged.__setitem__)
    assert (found, logged["rewards/mix/right/mean"]) == ([1] * 5, 1)


class Writes:
    name = "writes"

    def __init__(self):
        self.asked = []

    async def complete(self, request):
        self.asked.append(request.messages[-1].content)
        return Completion(f"```python\n{RIGHT}```")


async def test_a_model_is_told_how_its_code_is_called():
    summary, _ = await graded(FUNCTIONS.values(), model=(model := Writes()))
    assert summary.metrics["pass@1"].value == 1
    assert all("add" in asked and "1234" not in asked for asked in model.asked)


def test_samples_are_joined_by_task_id_and_can_be_shown_and_scored_again():
    sandbox()
    tasks = write_jsonl("tasks.jsonl", [{"task_id": "T/0", **FUNCTIONS["EvalPlus"]}])
    samples = [
        {"task_id": "T/0", "completion": "    return 3"},
        {"task_id": "T/0", "solution": RIGHT},
    ]
    flags = "--responses", write_jsonl("samples.jsonl", samples), "--pass-k", 2, "--out", "run"
    ran = in_process("run", "code", "--dataset", tasks, *flags, "--json")
    metrics = {name: each["value"] for name, each in json.loads(ran.stdout)["metrics"].items()}
    assert metrics == {"pass@1": 0.5, "pass@2": 1, "base_pass@1": 1}
    assert "it fails test 2" in in_process("show", "run", "--id", "T/0").stdout
    assert in_process("rescore", "run").returncode == 0
