"""What `torch.compile` keeps after its function has gone: the code, and the pool of that code's CUDA graphs."""

from __future__ import annotations

import sys

from .._typing import Any
from .base import RESET, Insides, Resource, imported, instances

ID = "resource:compiled"

_TREES = "torch._inductor.cudagraph_trees"
_MAX_NAMED = 3


def _name_of(code: Any, entry: Any) -> str | None:
    if "torch_dynamo_resume_in" in code.co_name:
        return None
    if not code.co_filename.endswith("_dynamo/external_utils.py"):
        return str(getattr(code, "co_qualname", code.co_name)).rpartition("<locals>.")[2] + "()"
    # One of PyTorch's own modules is compiled through a wrapper, and only that wrapper's guards have its class.
    guards = getattr(entry, "guard_manager", None)
    for guard in getattr(guards, "code_parts", None) or ():
        if guard.startswith("___check_type_id(L['fn'],") and "<class '" in guard:
            return str(guard.partition("<class '")[2].partition("'")[0].rpartition(".")[2] + ".forward()")
    return "a module's forward()"


def _compiled_functions() -> list[str]:
    entries_of = getattr(sys.modules["torch"]._C._dynamo.eval_frame, "_debug_get_cache_entry_list", lambda code: [None])
    codes = [reference() for reference in list(imported("torch._dynamo.convert_frame").input_codes.seen)]
    names = [_name_of(code, entry) for code in codes if code is not None for entry in entries_of(code)]
    return list(dict.fromkeys(filter(None, names)))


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
    return [Resource(ID, name, why, "torch.compiler.reset()", loss, RESET, outside=reserved - in_use, gain=reserved)]


def release() -> None:
    sys.modules["torch._dynamo"].reset()
    # Some versions reset the graphs only for a back end that is still known.
    if trees := imported(_TREES):
        trees.reset_cudagraph_trees()
