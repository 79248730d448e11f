"""The tensors that tracing has baked into TorchScript's graphs, which its global compilation unit keeps for good."""

from __future__ import annotations

import time

from .. import _native
from .._typing import Any
from .base import NOTHING, Insides, Resource, imported

_CONSTANTS = "resource:torchscript", "TorchScript's constants"
# A large scripted model has thousands of graphs. The constants of those that are left show as held from native code.
_MAX_SECONDS = 0.2


def _functions() -> list[Any]:
    unit = getattr(imported("torch.jit._state"), "_python_cu", None)
    return list(unit.get_functions()) if hasattr(unit, "get_functions") else []  # type: ignore[union-attr]


def insides() -> list[Insides]:
    functions, tensors, deadline = _functions(), [], time.monotonic() + _MAX_SECONDS
    # Asking for the graph of a function that is still being compiled would compile it here.
    for function in reversed(functions) if functions and not _native.is_running_in("/torch/jit/") else ():
        try:
            nodes = function.graph.findAllNodes("prim::Constant")
        except RuntimeError:
            continue  # It has no graph, as a builtin has none.
        tensors += [node.t("value") for node in nodes if node.hasAttribute("value") and node.kindOf("value") == "t"]
        if time.monotonic() > deadline:
            break
    return [Insides(*_CONSTANTS, [], [], tuple(tensors))] if tensors else []


def resources() -> list[Resource]:
    why = (
        "Tracing stores the tensors that a function closes over in its graph, and TorchScript keeps every graph until "
        "the process ends. Pass such tensors as arguments."
    )
    return [Resource(*_CONSTANTS, why, None, "", NOTHING)] if _functions() else []
