"""Tells whether a cell is likely to call CUDA. That decides only where a parked kernel waits, and loses nothing.

A cell that waits before it starts can be interrupted. One that waits inside a CUDA call cannot.
"""

from __future__ import annotations

import gc
import re
import sys
from types import CodeType, FunctionType, ModuleType

from ._typing import Any

_GPU_WORDS = re.compile(r"cuda|cupy|jax|tensorflow", re.IGNORECASE)
_EVERY_VARIABLE = re.compile(r"\b(whos|dump_session|dump_module)\b|\b(globals|locals|vars)\(\)")
_MAX_OBJECTS = 20_000


def _is_on_gpu(value: object) -> bool:
    kind, torch = type(value), sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            return bool(torch.Tensor.is_cuda.__get__(value))
    if torch is not None and kind is torch.device:
        return "cuda" in str(value)
    name = vars(value).get("__name__") if kind is ModuleType else value if kind is str else kind.__module__
    return type(name) is str and len(name) < 100 and bool(_GPU_WORDS.search(name))


def _inside(value: object, namespace: dict[str, Any]) -> list[object]:
    """A function leads to what it names, if it is the notebook's own. A library's code and classes are not followed."""
    if type(value) is FunctionType:
        return [value.__code__] if value.__globals__ is namespace else []
    if type(value) is CodeType:
        return [*value.co_consts, *value.co_names, *(namespace.get(name) for name in value.co_names)]
    return [] if issubclass(type(value), (type, ModuleType)) else gc.get_referents(value)


def may_need_gpu(cell: str, namespace: dict[str, Any]) -> bool:
    if _GPU_WORDS.search(cell):
        return True
    names = set(namespace) if _EVERY_VARIABLE.search(cell) else set(re.findall(r"\w+", cell))
    waiting = [namespace[name] for name in names if name in namespace]
    seen = {id(namespace)}
    for value in waiting:
        if id(value) not in seen and len(seen) < _MAX_OBJECTS:
            seen.add(id(value))
            if _is_on_gpu(value):
                return True
            waiting.extend(_inside(value, namespace)[:_MAX_OBJECTS])
    return False
