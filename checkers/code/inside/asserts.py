"""Tests that are Python statements. They run in the examiner, and call the program from there."""

import ast
import builtins
import marshal
import random
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from checkers.code.inside.remote import Solution, Unsuitable
from checkers.code.inside.solution import compiled_start
from checkers.code.inside.tally import Enough, Tally, shown, shown_arguments

Task = dict[str, Any]

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NO_TESTS = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.Return)
_CANDIDATE = "__candidate__"


def prepare(task: Task, solution: Solution, tally: Tally, start: str, code: str | None) -> bytes:
    """Compile the tests, and try them on the task's own solution if it has one."""
    try:
        tree = ast.parse(task["tests"])
        names = [task["function"]] if task["function"] else _wanted(task["tests"], tree, code)
        count = _instrument(tree, names)
        compiled = compile(ast.fix_missing_locations(tree), "tests.py", "exec")
    except (SyntaxError, ValueError) as error:
        raise Unsuitable(f"its tests are not valid Python: {error}") from None
    _import_libraries(tree)
    if not (names and count):
        raise Unsuitable("its tests never call the program")
    prepared = marshal.dumps((compiled_start(task["start"]), compiled, names, count))
    if code is not None:
        run(task, solution, tally, start, code, prepared)
    return prepared


def run(
    task: Task, solution: Solution, tally: Tally, start: str, code: str, prepared: bytes
) -> None:
    helpers, tests, names, tally.tests = marshal.loads(prepared)
    found = dict(zip(names, solution.ask("load", start, code, names, False), strict=True))
    vars(sys.modules.setdefault("solution", ModuleType("solution"))).update(found)
    test = _Test(solution, tally)
    scope = {"__name__": "__main__", "__test__": test, "__equal__": test.equal}
    exec(helpers, scope)  # the task's own, whatever the program has made of them
    random.seed(0)
    exec(tests, scope | found | {_CANDIDATE: found[names[0]]})
    if solution.ended:  # a test has caught it
        raise solution.ended
    if not (solution.last_call or tally.failure):
        raise Unsuitable("its tests never call the program")


class _Test:
    """Surrounds each statement that is a test."""

    def __init__(self, solution: Solution, tally: Tally) -> None:
        self._solution, self._tally = solution, tally

    def __call__(self, source: str) -> "_Test":
        self._source = source
        self._compared: list[object] = []
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None:
            self._tally.passed += 1
        elif not isinstance(error, Unsuitable | Enough):
            self._tally.fail(error, f"it fails `{self._source}`", **self._shown())
            return True
        return False

    def equal(self, left: Any, right: Any) -> Any:
        self._compared = [left, right]
        if is_equal := left == right:
            self._compared = []
        return is_equal

    def _shown(self) -> dict[str, str]:
        if not (call := self._solution.last_call):
            return {}
        values = self._compared or call.returned
        if call.returned and values[-1] is call.returned[0]:
            values = values[::-1]
        texts = dict(zip(("actual", "expected"), map(shown, values), strict=False))
        return {"input": shown_arguments(call.arguments, call.keywords), **texts}


def _import_libraries(tree: ast.Module) -> None:
    """A library that the sandbox lacks would else look like a fault of each program's."""
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "solution" not in ast.unparse(node):
            try:
                exec(ast.unparse(node), {})
            except ImportError as error:
                raise Unsuitable(f"its tests need an `image` with a library: {error}") from None


def _wanted(tests: str, tree: ast.Module, solution: str | None) -> list[str]:
    """The names that the program is to define. It gets to replace no other, such as `set`."""
    own: set[str] = set()
    with suppress(SyntaxError, ValueError):
        body = ast.parse(solution or "").body
        own = {node.name for node in body if isinstance(node, _DEFINITIONS)}
    table = symtable.symtable(tests, "tests.py", "exec")
    bound = {each.get_name() for each in table.get_symbols() if each.is_local()}
    free = set(_globals_in(table)) - bound
    modules = (free - own) & set(_owners_in(tree)) & sys.stdlib_module_names
    tree.body[:0] = [ast.Import([ast.alias(name)]) for name in sorted(modules)]
    wanted = {name for name in free - modules if name in own or not hasattr(builtins, name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            wanted |= {each.name for each in node.names} - {"*"}
    return sorted(wanted)


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global())
    for child in table.get_children():
        yield from _globals_in(child)


def _owners_in(tree: ast.AST) -> Iterator[str]:
    """Each `math` of a `math.isclose`. Tests may count on the solution's imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield node.value.id


def _instrument(tree: ast.Module, names: list[str]) -> int:
    """Have the tests run and be counted one by one, and return their number."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    uncalled = [name for name in functions if name not in _names_in(tree)]
    tree.body += ast.parse("\n".join(f"{n}()" for n in uncalled if n.startswith("test"))).body
    block: ast.Module | ast.FunctionDef = tree
    if "check" in uncalled:
        tree.body += ast.parse(f"check({_CANDIDATE})").body
    if "check" in functions and len(functions["check"].args.args) == 1:
        block = functions["check"]
        names = [*names, block.args.args[0].arg]
    tested = {*names, *functions}
    places = [n for n, node in enumerate(block.body) if _is_test(node, tested)]
    for place in places:
        source = ast.Constant(ast.unparse(node := block.body[place])[:300])
        block.body[place] = ast.With([ast.withitem(_call("__test__", source))], [node])
    for each in ast.walk(tree):
        match each:
            case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
                each.test = _call("__equal__", left, right)
    return len(places)


def _is_test(node: ast.stmt, tested: set[str]) -> bool:
    """`assert True` is none, and earns no share."""
    if isinstance(node, _NO_TESTS):
        return False
    has_assert = any(isinstance(each, ast.Assert) for each in ast.walk(node))
    return bool(_names_in(node) if has_assert else _names_in(node) & tested)


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
