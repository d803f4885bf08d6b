"""Reading a row's tests: HumanEval's `check`, MBPP's assertions, or inputs with their outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lever_grpo.data.tables.cells import parse_cell

TEST_COLUMNS = (
    *("test", "tests", "entry_point", "test_list", "test_setup_code", "test_imports"),
    *("input_output", "test_cases", "inputs", "outputs"),
)


@dataclass(frozen=True)
class Problem:
    """What a program has to pass: tests that are run after it, or cases of input and output."""

    tests: str = ""
    entry_point: str = ""  # what the tests' `check` is given
    cases: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Problem":
        """Read a row's columns. Raise ValueError unless they hold tests that can be run."""
        listed = ("test", "tests", "test_list", "test_cases", "input_output")
        cells = [parse_cell(row[name]) for name in listed if _is_set(row.get(name))]
        if _is_set(row.get("inputs")):
            cells.append({name: parse_cell(row.get(name)) for name in ("inputs", "outputs")})
        if not cells:
            raise ValueError(
                f"it has no tests, in any of the columns {', '.join(listed)} or inputs"
            )
        cell = cells[0]
        if isinstance(cell, list) and all(isinstance(case, Mapping) for case in cell):
            cell = {f"{name}s": [case.get(name) for case in cell] for name in ("input", "output")}
        if isinstance(cell, Mapping):
            return cls._of_cases(cell)
        setup = (parse_cell(row.get(name)) for name in ("test_imports", "test_setup_code"))
        tests = "\n".join(_text(part) for part in (*setup, cell) if _is_set(part))
        entry_point = str(row["entry_point"]) if _is_set(row.get("entry_point")) else ""
        try:
            names = compile(tests, "its tests", "exec").co_names
        except SyntaxError as error:
            raise ValueError(f"its tests are not Python: {error}") from None
        if "def check(" in tests and not entry_point and len(set(names) - {"METADATA"}) == 1:
            raise ValueError("its tests only define `check`, and it has no entry_point for that")
        return cls(tests, entry_point)

    @classmethod
    def _of_cases(cls, cell: Mapping[str, Any]) -> "Problem":
        inputs, outputs = cell.get("inputs"), cell.get("outputs")
        are_lists = isinstance(inputs, list) and isinstance(outputs, list)
        if (
            not (are_lists and inputs and outputs and len(inputs) == len(outputs))
            or None in outputs
        ):
            raise ValueError("its tests need as many outputs as inputs, and at least one")
        pairs = zip(inputs, outputs, strict=True)
        if not (name := cell.get("fn_name")):
            return cls(cases=tuple((_text(given or ""), _text(wanted)) for given, wanted in pairs))
        # APPS calls a function or a method of `Solution`, and wraps some results in a list.
        function = f"(Solution().{name} if 'Solution' in globals() else {name})"
        checks = (f"assert {y!r} in ((found := {function}(*{x!r})), [found])" for x, y in pairs)
        return cls("\n".join(checks))


def _is_set(cell: Any) -> bool:
    """Say whether a cell holds anything. A data frame's empty ones are NaN."""
    return cell is not None and cell == cell and cell not in ("", [], "[]")


def _text(lines: Any) -> str:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else str(lines)
