"""What `swap` needs from PyTorch itself. The move is in the probe's `swap` module."""

from __future__ import annotations

import sys

from .. import _failures, _native
from .._typing import Any
from . import pytorch_settings as settings
from .base import imported, instances

_OLDEST_VERSION = (2, 1)
# They can be given a tensor's address, and keep that without a reference to the tensor.
_BINDING_LIBRARIES = {"tensorrt": "TensorRT", "torch_tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime"}
# The id of a stream that PyTorch did not make is its address, and that stream may have been destroyed.
_MAX_OWN_STREAM_ID = 2**16


def obstacle(torch: Any, backend: str) -> str | None:
    if settings.version(torch) < _OLDEST_VERSION:
        return f"PyTorch {torch.__version__} is too old. Version 2.1 or newer is needed."
    if backend != "native":
        return f"Swapping needs PyTorch's own allocator, and this process uses the `{backend}` back end."
    return None


def binding_library() -> str | None:
    return next((name for module, name in _BINDING_LIBRARIES.items() if module in sys.modules), None)


def _streams(cuda: Any) -> list[Any]:
    """PyTorch's own, other than the default stream."""
    return [stream for stream in instances(cuda, "Stream") if 0 < stream.stream_id < _MAX_OWN_STREAM_ID]


def capture_streams() -> list[int]:
    """The streams on which a graph could be being captured."""
    cuda = imported("torch.cuda")
    if cuda is None or not cuda.is_initialized() or not _native.has_instances(cuda.CUDAGraph):
        return []
    return [stream.cuda_stream for stream in _streams(cuda)]


def allocate(ordinal: int, blocks: list[tuple[int, int]]) -> list[int]:
    """Each block is a size and a stream. It stops at the first that does not fit."""
    torch, addresses = sys.modules["torch"], []
    torch.cuda.set_device(ordinal)
    with _failures.expected():
        for size, stream in blocks:
            try:
                addresses.append(torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream))
            except RuntimeError:
                break
    return addresses


def record_streams(arrays: list[Any]) -> None:
    """`arrays` are tensors and storages."""
    torch = sys.modules["torch"]
    streams = _streams(torch.cuda)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        for array in arrays if streams else ():
            storage = array.untyped_storage() if isinstance(array, torch.Tensor) else array
            tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for stream in {torch.cuda.default_stream(storage.device), *streams}:
                if stream.device == storage.device:
                    tensor.record_stream(stream)
