"""Moves PyTorch's tensors, for `offload` and `compact`. Each argument is a list of the tensors on one storage.

A storage is copied to the host before anything is done to it, and that copy stays until the data is safe elsewhere.
This runs beside a main thread that waits, so no interrupt or signal handler comes in between.
"""

from __future__ import annotations

import sys

from .._native import VramscopeError, available_host_ram
from .._typing import Any

# Host RAM that a move leaves untouched, for the program to go on with.
_HOST_MARGIN = 256 * 2**20


def offload(groups: list[list[Any]]) -> None:
    if not groups:
        return
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch.no_grad():
        for tensors, copy in zip(groups, _copy_to_host(torch, groups), strict=True):
            _rebase(torch, tensors, copy)


def compact(groups: list[list[Any]]) -> None:
    if not groups:
        return
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch.no_grad():
        storages = [tensors[0].untyped_storage() for tensors in groups]
        away = list(zip(groups, storages, _copy_to_host(torch, groups), strict=True))
        try:
            for storage in storages:
                storage.resize_(0)
            torch.cuda.empty_cache()
        finally:
            left_on_host = _bring_back(torch, away)
    if left_on_host:
        raise VramscopeError(
            f"The GPU had no room for {left_on_host} of {len(groups)} storages on their way back, so their tensors "
            "are now on the CPU, with their values intact. Move them with .to(device) once there is room."
        )


def _copy_to_host(torch: Any, groups: list[list[Any]]) -> list[Any]:
    """A failure here has changed nothing."""
    storages = [tensors[0].untyped_storage() for tensors in groups]
    needed, available = sum(storage.nbytes() for storage in storages), available_host_ram()
    if available is not None and needed + _HOST_MARGIN > available:
        raise VramscopeError(
            f"This needs {needed >> 20} MiB of host RAM, and {available >> 20} MiB is free. Nothing was moved. "
            "Free some RAM, or move less at a time."
        )
    # This thread is new, so its device is 0, where `empty_cache` would create a context.
    torch.cuda.set_device(storages[0].device)
    # Another stream may still be writing to them.
    for device in {storage.device for storage in storages}:
        torch.cuda.synchronize(device)
    try:
        return [storage.cpu() for storage in storages]
    except (RuntimeError, MemoryError) as error:
        raise VramscopeError(f"The copy to host RAM failed, so nothing was moved. Free some RAM. ({error})") from None


def _rebase(torch: Any, tensors: list[Any], storage: Any) -> None:
    """Point the tensors at `storage`, each as the same view that it was."""
    for tensor in tensors:
        with torch.inference_mode(tensor.is_inference()):
            view = torch.empty(0, dtype=tensor.dtype, device="cpu")
            view.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
            view = view.conj() if tensor.is_conj() else view
            torch.Tensor.data.__set__(tensor, view._neg_view() if tensor.is_neg() else view)


def _bring_back(torch: Any, away: list[tuple[list[Any], Any, Any]]) -> int:
    """Refill each storage from its copy, and return how many had to stay on the host."""
    left_on_host = []
    for tensors, storage, copy in away:
        try:
            storage.resize_(copy.nbytes()).copy_(copy)
        except Exception:
            left_on_host.append((tensors, copy))
    for tensors, copy in left_on_host:
        _rebase(torch, tensors, copy)
    for device in {storage.device for _, storage, _ in away}:
        torch.cuda.synchronize(device)
    return len(left_on_host)
