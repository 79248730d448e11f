"""TensorFlow, from `get_memory_info`. It tells what is in use but not the arena's size, whose rest stays unclaimed."""

from __future__ import annotations

import os

from .base import Adapter, Usage, imported

_ARENA = (
    'TensorFlow keeps its arena until the process ends, and the free part appears as "Outside allocators". Set '
    "TF_FORCE_GPU_ALLOW_GROWTH=true before it starts, to take only what it needs."
)


class TensorFlow(Adapter):
    name = "tensorflow"
    needs = "tensorflow"

    def usage(self, ordinal: int) -> Usage | None:
        context = imported("tensorflow.python.eager.context").context_safe()
        # Any public call would initialise it, and take the arena.
        if context is None or not context._initialized:
            return None
        # TensorFlow numbers the visible devices afresh.
        visible = [device.name.rpartition(":")[2] for device in self.module.config.get_visible_devices("GPU")]
        if str(ordinal) not in visible:
            return None
        in_use = self.module.config.experimental.get_memory_info(f"GPU:{visible.index(str(ordinal))}")["current"]
        if os.environ.get("TF_GPU_ALLOCATOR") == "cuda_malloc_async":
            return Usage(self.name, in_use, in_use, pooled=True)
        return Usage(self.name, in_use, in_use, arena=_ARENA)
