"""``%%vram peak``: runs a cell as IPython would, and records the cell as a step."""

from __future__ import annotations

import sys
from types import CodeType

from ._cell_output import display, usage_error
from ._failures import cell_files
from ._native import VramscopeError, show_peak
from ._steps import RecordedStep
from ._typing import Any

# How IPython rewrites a cell that starts with the magic.
_CALL = "get_ipython().run_cell_magic('vram', "
# The flag of code that awaits.
_COROUTINE = 0x80


def allow_await(shell: Any) -> None:
    """A magic cannot wait for the event loop that runs it, so IPython must await the magic's result."""

    def await_peak(lines: list[str]) -> list[str]:
        if len(lines) != 1 or not lines[0].startswith(_CALL):
            return lines
        import ast

        try:
            _, cell = ast.literal_eval("(" + lines[0].removeprefix(_CALL))
        except (SyntaxError, TypeError, ValueError):
            return lines
        return [f"await {lines[0]}"] if _awaits(shell, cell) else lines

    if not any(getattr(other, "__module__", None) == __name__ for other in shell.input_transformers_post):
        shell.input_transformers_post.append(await_peak)


def _awaits(shell: Any, cell: str) -> bool:
    return bool(shell.should_run_async(cell, transformed_cell=shell.transform_cell(cell)))


class _CellStep(RecordedStep):
    def __init__(self, shell: Any, request: dict[str, object]) -> None:
        super().__init__(request)
        self._shell = shell

    def _keep(self, text: str) -> None:
        super()._keep(text)
        display(self._shell, show_peak(text))

    def _refuse(self, error: VramscopeError) -> None:
        """The cell itself has succeeded, so it keeps its value, and "Run All" goes on."""
        print(f"vramscope: {error}", file=sys.stderr)


def _compile(shell: Any, cell: str, may_await: bool) -> list[CodeType]:
    """The statements, and then the expression that gives the cell its value."""
    import ast

    source = "\n" + shell.transform_cell(cell)
    file = shell.compile.cache(source, max(cell_files().values(), default=0))
    tree, value = shell.compile.ast_parse(source, file), ast.parse("None", mode="eval")
    is_silenced = any(
        source.split("\n")[end.end_lineno - 1].encode()[end.end_col_offset :].lstrip().startswith(b";")
        for end in tree.body[-1:]
    )
    tree = shell.transform_ast(tree)
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not is_silenced:
        value = ast.Expression(tree.body.pop().value)
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if may_await else 0):
        return [shell.compile(tree, file, "exec"), shell.compile(value, file, "eval")]


def run(shell: Any, cell: str, request: dict[str, object]) -> object:
    """Returns the cell's value or, for a cell that awaits, a coroutine that gives the value."""
    awaits = _awaits(shell, cell)
    parts = _compile(shell, cell, awaits)
    if awaits:
        return _run_awaiting(shell, parts, request)
    with _CellStep(shell, request):
        for part in parts:
            value = eval(part, shell.user_global_ns, shell.user_ns)
    return value


async def _run_awaiting(shell: Any, parts: list[CodeType], request: dict[str, object]) -> object:
    try:
        with _CellStep(shell, request):
            for part in parts:
                value = eval(part, shell.user_global_ns, shell.user_ns)
                if part.co_flags & _COROUTINE:
                    value = await value
    except VramscopeError as error:
        raise usage_error(error) from None
    return value
