"""PyTorch's process groups, with the buffers that NCCL was seen to take for them."""

from __future__ import annotations

import os
import sys

from .. import _native
from .._typing import Any
from .base import DROP, Adapter, Resource, Usage

_PREFIX = "resource:group-"
_MAX_RANKS_NAMED = 8


class Nccl(Adapter):
    name = "nccl"
    needs = "torch.distributed.distributed_c10d"

    def __init__(self) -> None:
        # By device: the version of the driver's allocations, and the buffers' bytes then.
        self.seen: dict[int, tuple[int, int]] = {}

    def groups(self) -> dict[str, Any]:
        """By name, those that have a communicator. One is made when a group is first used."""
        world = self.module._world
        backends = list(world.pg_map.items())
        on_gpu = [group for group, (backend, *_) in backends if "nccl" in backend or backend == "undefined"]
        return {world.pg_names[group]: group for group in on_gpu if group in world.pg_names and _is_connected(group)}

    def buffer_bytes(self, ordinal: int) -> int:
        version = _native.allocations_version()
        if self.seen.get(ordinal, (None, 0))[0] != version:
            self.seen[ordinal] = version, _native.buffer_bytes(ordinal, "NCCL", "/torch/") or 0
        return self.seen[ordinal][1]

    def publish_rank(self) -> None:
        """Lightning's rank 0 and `multiprocessing.spawn`'s ranks start with no variable that says so."""
        group = self.module.GroupMember.WORLD
        address = ":".join(filter(None, map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT"))))
        name = f"PyTorch job at {address[:60]}" if address else f"PyTorch job under PID {os.getppid()}"
        _native.set_rank((group.rank(), group.size()) if group is not None and group.size() > 1 else None, name)

    def usage(self, ordinal: int) -> Usage | None:
        self.publish_rank()
        size = self.buffer_bytes(ordinal) if self.module._world.pg_map else 0
        return Usage(self.name, size, size, is_fixed=True) if size else None

    def resources(self, ordinals: list[int]) -> list[Resource]:
        groups = self.groups() if ordinals else {}
        total = sum(map(self.buffer_bytes, ordinals)) if groups else 0
        return [self.resource(name, group, total, len(groups)) for name, group in groups.items()]

    def resource(self, name: str, group: Any, total: int, count: int) -> Resource:
        ranks = sorted(self.module._world.pg_group_ranks.get(group, ()))
        is_default = group is self.module.GroupMember.WORLD
        members = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
        members = members if 0 < len(ranks) <= _MAX_RANKS_NAMED else f"{group.size()} ranks"
        title = f"{'default process group' if is_default else f'process group {name}'} ({members})"
        why = (
            "NCCL keeps buffers for each process group until the group is destroyed, even if no variable refers to it."
        )
        if not total:
            why += " The buffers were allocated before the probe was loaded, so their size is unknown"
            why += ' and they appear as "Outside allocators".'
        elif count > 1:
            why += f" NCCL does not report sizes by group, so each of the {count} groups is given an equal share."
        others = ", and every other group with it" if is_default else ""
        loss = f"{title}{others}: a collective on it then fails here, and its other ranks would hang"
        gain = (total if is_default else total // count) or None
        return Resource(_PREFIX + name, title, why, None, loss, DROP, total // count, gain=gain, is_in_use=True)

    def release(self, resource_id: str) -> None:
        if resource_id.startswith(_PREFIX) and (group := self.groups().get(resource_id.removeprefix(_PREFIX))):
            # Destroying it in the usual way may wait for its other ranks to do the same.
            abort = getattr(self.module, "_abort_process_group", None) if group.size() > 1 else None
            (abort or self.module.destroy_process_group)(group)


def _is_connected(group: Any) -> bool:
    try:
        backend = group._get_backend(sys.modules["torch"].device("cuda"))
    except RuntimeError:
        return False
    # A debug wrapper has the real one inside. From PyTorch 2.15 on, that is a `ProcessGroupNCCL2`.
    backend = getattr(backend, "wrapped_pg", backend)
    return "NCCL" in type(backend).__name__ and getattr(backend, "_is_initialized", lambda: True)()
