"""Tests that are Python statements. They run in the examiner, and call the program from there."""

import ast
import builtins
import marshal
import random
import re
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any, TypeGuard

from checkers.code.inside.remote import Solution, Unsuitable
from checkers.code.inside.solution import compiled_start
from checkers.code.inside.tally import Enough, Tally, shown, shown_arguments

Task = dict[str, Any]

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NO_TESTS = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.Return)
_CANDIDATE = "__candidate__"
_CAN_FAIL = re.compile(r"\b(?:assert|raise|exit\b|fail\b)")
_INTERCEPTS = re.compile(r"\bredirect_std\w+\(|\bsys\.std\w+ = |\bpatch(?:\.\w+)?\(")


def prepare(task: Task, solution: Solution, tally: Tally, start: str, code: str | None) -> bytes:
    """Compile the tests, and try them on the task's own solution if it has one."""
    try:
        tree = _Asserting().visit(ast.parse(task["tests"]))
        source = ast.unparse(tree)
        wanted = _wanted(task["tests"], tree, code, compiled_start(task["start"]))
        names = list(dict.fromkeys(filter(None, [task["function"], *wanted])))
        count = _instrument(tree, names)
        compiled = compile(ast.fix_missing_locations(tree), "tests.py", "exec")
    except (SyntaxError, ValueError) as error:
        raise Unsuitable(f"its tests are not valid Python: {error}") from None
    _import_libraries(tree)
    if not (names and count):
        raise Unsuitable("its tests never call the program")
    if not _CAN_FAIL.search(task["start"] + source):
        raise Unsuitable("its tests assert nothing")
    if code is None and _INTERCEPTS.search(source):  # else its own solution shows whether they work
        raise Unsuitable("its tests patch the program or capture its output, in another process")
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


class _Asserting(ast.NodeTransformer):
    """A comparison that stands alone is meant as a test, though Python would drop its result."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.Assert(node.value, None) if isinstance(node.value, ast.Compare) else node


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
        if _is_import(node) and "solution" not in ast.unparse(node):
            try:
                exec(ast.unparse(node), {})
            except ImportError as error:
                raise Unsuitable(f"its tests need an `image` with a library: {error}") from None


def _wanted(tests: str, tree: ast.Module, solution: str | None, start: CodeType) -> list[str]:
    """The names that the program is to define. It gets to replace no other, such as `set`."""
    body: list[ast.stmt] = []
    with suppress(SyntaxError, ValueError):
        body = ast.parse(solution or "").body
    own = {node.name for node in body if isinstance(node, _DEFINITIONS)}
    free = _free_in(tests) - _bound_by(start)
    others = {name for name in free - own if not hasattr(builtins, name)}
    wanted = (free & own) | (others - _supply_imports(tree, body, others))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            wanted |= {each.name for each in node.names} - {"*"}
    return sorted(wanted)


def _supply_imports(tree: ast.Module, solution: list[ast.stmt], names: set[str]) -> set[str]:
    """Tests may count on a solution's imports. Give them those, and return the names so found."""
    modules = sorted(set(_owners_in(tree)) & sys.stdlib_module_names & names)
    found: set[str] = set()
    for node in [*tree.body, *solution, *(ast.Import([ast.alias(name)]) for name in modules)]:
        if _is_import(node) and (given := _bound_by(ast.unparse(node)) & (names - found)):
            found |= given
            renamed = [each for each in node.names if each.asname in given]
            if isinstance(node, ast.ImportFrom):  # its other names must not hide the program's
                plain = map(ast.alias, sorted(given - {each.asname for each in renamed}))
                tree.body.insert(0, ast.ImportFrom(node.module, [*renamed, *plain], 0))
            else:
                tree.body.insert(0, node)
    return found


def _is_import(node: ast.AST) -> TypeGuard[ast.Import | ast.ImportFrom]:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _bound_by(code: str | CodeType) -> set[str]:
    """The names that some of the task's own code defines. What fails is reported elsewhere."""
    names: dict[str, Any] = {}
    with suppress(Exception):
        exec(code, names)
    return set(names)


def _free_in(tests: str) -> set[str]:
    """The global names that they use, and do not define."""
    symbols = list(_globals_in(symtable.symtable(tests, "tests.py", "exec")))
    bound = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    return {each.get_name() for each in symbols} - bound


def _globals_in(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (each for each in table.get_symbols() if each.is_global())
    for child in table.get_children():
        yield from _globals_in(child)


def _owners_in(tree: ast.AST) -> Iterator[str]:
    """Each `math` of a `math.isclose`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield node.value.id


def _instrument(tree: ast.Module, names: list[str]) -> int:
    """Have the tests run and be counted one by one, and return their number."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    used = _names_in(tree)
    uncalled = [name for name in functions if name not in used]
    for node in tree.body:
        if isinstance(node, _DEFINITIONS) and node.name not in used and _needs_a_runner(node):
            raise Unsuitable(f"its test `{node.name}` needs pytest or unittest, which are not run")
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


def _needs_a_runner(node: ast.stmt) -> bool:
    """Whether it holds tests that a plain call would not run. A program must not pass without."""
    if isinstance(node, ast.ClassDef):
        return any(isinstance(n, _DEFINITIONS) and n.name.startswith("test") for n in node.body)
    if isinstance(node, ast.FunctionDef):
        return node.name.startswith("test") and len(node.args.args) > len(node.args.defaults)
    return isinstance(node, ast.AsyncFunctionDef) and node.name.startswith("test")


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
