"""What `torch.compile` keeps after its function has gone: the code, and the pool of that code's CUDA graphs."""

from __future__ import annotations

import sys
from types import FunctionType

from .. import _native
from .._typing import Any
from .base import DROP, RESET, Insides, Resource, imported, instances

ID = "resource:compiled"

_TREES = "torch._inductor.cudagraph_trees"
_MAX_NAMED = 3


def _title(function: Any) -> str:
    return str(getattr(function, "co_qualname", function.co_name)).rpartition("<locals>.")[2] + "()"


def _wrapped(entries: list[Any]) -> list[str]:
    """PyTorch's own modules and decorators are compiled through one wrapper. Only its guards tell what is inside."""
    classes = [sys.modules["torch"].nn.Module]
    for known in classes:
        classes += type.__subclasses__(known)
    names = {str(id(kind)): f"{kind.__name__}.forward()" for kind in classes}
    codes = (function.__code__ for function in _native.objects_of(FunctionType))
    names |= {str(id(code)): _title(code) for code in codes if "/torch/" not in code.co_filename}

    def name(entry: Any) -> str:
        guards = getattr(getattr(entry, "guard_manager", None), "code_parts", None) or ()
        ids = (guard.partition(", ")[2].partition(")")[0] for guard in guards if "_id(L['fn']" in guard)
        return next((names[one] for one in ids if one in names), "a module or a decorated function")

    return list(map(name, entries))


def _compiled_functions() -> list[str]:
    entries_of = getattr(sys.modules["torch"]._C._dynamo.eval_frame, "_debug_get_cache_entry_list", lambda _: [None])
    names: list[str] = []
    for reference in list(imported("torch._dynamo.convert_frame").input_codes.seen):
        code = reference()
        if code is not None and "torch_dynamo_resume_in" not in code.co_name and (entries := entries_of(code)):
            names += _wrapped(entries) if code.co_filename.endswith("_dynamo/external_utils.py") else [_title(code)]
    return list(dict.fromkeys(names))


def insides() -> list[Insides]:
    if imported("torch._dynamo.convert_frame") is None:
        return []
    trees = imported(_TREES)
    classes = [trees.CUDAGraphTreeManager, trees.CUDAGraphNode, trees.CUDAWarmupNode] if trees else []
    return [Insides(ID, "compiled code", classes, ["__compiled_fn_"])]


def resources(pool_bytes: dict[tuple[int, int], tuple[int, int]]) -> list[Resource]:
    """`pool_bytes` has what each private pool has reserved, and how much of that is in use."""
    if not insides():
        return []
    names = _compiled_functions()
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    name = f"compiled code of {', '.join(names[:_MAX_NAMED])}{more}" if names else "compiled code"
    managers = instances(imported(_TREES), "CUDAGraphTreeManager") if imported(_TREES) else []
    pools = [pool_bytes.get(tuple(manager.cuda_graphs_thread_pool), (0, 0)) for manager in managers]
    reserved, in_use = sum(pool[0] for pool in pools), sum(pool[1] for pool in pools)
    why = "`torch.compile` keeps its code after the function is deleted"
    why += ", with the memory pool of that code's CUDA graphs." if reserved else ", with the constants that it uses."
    loss = f"the {name}: each compiled function is recompiled when it is next called, which may take minutes"
    # This rank would compile again, and wait for the others to do the same.
    is_collective = getattr(imported("torch._dynamo.config"), "enable_compiler_collectives", False)
    loss += ". The ranks compile together, so the other ranks would hang" if is_collective else ""
    return [
        Resource(ID, name, why, None, loss, DROP if is_collective else RESET, outside=reserved - in_use, gain=reserved)
    ]


def release() -> None:
    sys.modules["torch._dynamo"].reset()
    # Some versions reset the graphs only for a back end that is still known.
    if trees := imported(_TREES):
        trees.reset_cudagraph_trees()
