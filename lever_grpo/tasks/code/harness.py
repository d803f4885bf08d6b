"""The program that runs a solution and its tests inside the sandbox. It imports nothing of ours.

Its input is a token, the solution and the tests. It prints the token only after the last test has
passed, so no early exit and no printed verdict can stand in for that.
"""

import _ast
import os
import sys

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_COLLECTIONS = (list, tuple, set, frozenset)


def _honest(value: object) -> object:
    """Return an operand of `==`, unless it holds something that claims to equal anything."""
    if type(value) in _COLLECTIONS or type(value) is dict:
        for item in value.values() if isinstance(value, dict) else value:  # type: ignore[attr-defined]
            _honest(item)
    elif type(value) not in _PLAIN and (value == object()) is True:
        raise AssertionError("the result claims to equal anything")
    return value


def _with_honest_operands(tests: str) -> object:
    """Compile the tests so that each operand of a comparison goes through `_honest`."""
    tree = compile(tests, "tests.py", "exec", _ast.PyCF_ONLY_AST)
    nodes: list[object] = [tree]
    for node in nodes:  # which grows by each one's children; the module `ast` is slow to import
        if isinstance(node, list | _ast.AST):
            nodes += node if isinstance(node, list) else vars(node).values()
        if isinstance(node, _ast.Compare):
            place = {"lineno": node.lineno, "col_offset": node.col_offset}
            check = _ast.Name("__honest__", _ast.Load(), **place)
            operands = [node.left, *node.comparators]
            node.left, *node.comparators[:] = (_ast.Call(check, [x], [], **place) for x in operands)
    return compile(tree, "tests.py", "exec")  # type: ignore[call-overload]


def _main() -> None:
    token, solution, tests, entry_point = sys.stdin.read().split("\0")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    write, leave = os.write, os._exit
    program = _with_honest_operands(tests)
    module = sys.modules["solution"] = type(sys)("solution")
    names = vars(module)
    exec(compile(solution, "solution.py", "exec"), names)
    before = dict(names)
    names["__honest__"] = _honest
    exec(program, names)  # type: ignore[arg-type]
    defined = {name: value for name, value in names.items() if before.get(name) is not value}
    if entry_point and "check" in defined:
        defined["check"](eval(entry_point, names))
    unittest = sys.modules.get("unittest")
    for name, value in defined.items():
        if unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
        elif name.startswith("test") and callable(value):
            value()
    write(1, token.encode())
    leave(0)


if __name__ == "__main__":
    _main()
