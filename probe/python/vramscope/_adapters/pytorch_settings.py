"""What PyTorch's version and settings say about the sizes of its segments and workspaces."""

from __future__ import annotations

import os

from .. import _native
from .._typing import Any

_KIB, _MIB = 2**10, 2**20
SMALL_SEGMENT_BYTES = _native.segment_bytes("")[0]
# cuBLAS's workspace from Hopper on, and before it.
_USUAL_WORKSPACES = [32 * _MIB, 8 * _MIB + 128 * _KIB]


def version(torch: Any) -> tuple[int, ...]:
    """Comparing `torch.__version__` itself imports a package."""
    return tuple(int(part) for part in str(torch.__version__).split(".")[:2])


def large_segment_bytes(snapshot: dict[str, Any]) -> int:
    """The size of a segment that large blocks share, which is also the page of an expandable one."""
    return _native.segment_bytes(snapshot.get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", ""))[1]


def workspace_sizes(torch: Any) -> list[int]:
    """The sizes of the blocks that PyTorch keeps for cuBLAS and cuBLASLt."""
    if version(torch) >= (2, 15) and os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") != "1":
        return []
    if hasattr(torch._C, "_cuda_getCublasWorkspaceSize"):
        return [torch._C._cuda_getCublasWorkspaceSize(), torch._C._cuda_getCublasLtWorkspaceSize()]
    # As in `:4096:8`: pairs of a size in KiB and a count.
    numbers = [int(part) for part in os.environ.get("CUBLAS_WORKSPACE_CONFIG", "").split(":") if part.isdecimal()]
    chosen = sum(size * count * _KIB for size, count in zip(numbers[::2], numbers[1::2], strict=False))
    of_lt = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    return [*([chosen] if chosen else _USUAL_WORKSPACES), int(of_lt) * _KIB if of_lt.isdecimal() else _MIB]
