"""Prints docs/python.md, from the docstrings of the package's public names. `make reference` runs it."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent / "probe/python/vramscope"


def text_of(node: ast.Module | ast.FunctionDef) -> str:
    return (ast.get_docstring(node) or "").replace("``", "`")


def reference() -> str:
    module = ast.parse((PACKAGE / "__init__.py").read_text())
    parts = ["# Python API", "<!-- Generated from the docstrings by `make reference`. -->", text_of(module)]
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and node.returns:
            signature = f"vramscope.{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
            signature = signature.replace("_Device", "int | str | None").replace("=", " = ")
            parts += [f"## `{node.name}`", f"```text\n{signature}\n```", text_of(node)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
