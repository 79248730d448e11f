"""Ways to run out of memory on a real GPU. Whatever uses them fills the GPU, so it must run alone.

Each way's code is run up to its `work()` while there is room. A ballast then takes all but `leave` MiB of the GPU.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .parts import PROGRAMS
from .rescues import QUICK, RAW, wait_for_notes
from .swaps import EXPANDABLE

BALLAST = """
cuda.start(); ballast = []
def clear():
    while ballast: cuda.free(ballast.pop())
def fill(leave):
    clear()
    cuda.call("cuMemGetInfo_v2", ctypes.byref(free := ctypes.c_uint64()), ctypes.byref(ctypes.c_uint64()))
    ballast.append(cuda.allocate(free.value // 2**20 - leave - 64))
    while cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(ctypes.c_uint64())) or free.value >= (leave + 4) * 2**20:
        ballast.append(cuda.allocate(2))
"""
TIMED = """
import hashlib, time
def digest(*tensors): return hashlib.sha256(b"".join(it.detach().cpu().numpy().tobytes() for it in tensors)).hexdigest()
def timed_work():
    started = time.perf_counter()
    return work(), time.perf_counter() - started
"""
NEIGHBOUR = "import torch; kept = torch.arange(2**27, device='cuda'); live = None"
LARGE = """
def large(gib=4): return torch.full([gib * 2**27], 3, device="cuda").mul_(7).sum().item()
torch.full([2**20], 3, device="cuda").mul_(7).sum().item()
work = large
"""
TORCH = "import torch" + LARGE
CUPY = """
import cupy
def by_cupy(gib=4): return int(cupy.full(int(gib * 2**27), 3).sum())
by_cupy(0.01)
work = by_cupy
"""
JAX = """
import jax, jax.numpy as jnp
make = jax.jit(lambda: jnp.full([2**30], 3, jnp.int32)).lower().compile()
last = jax.jit(lambda values: values[-1]).lower(jax.ShapeDtypeStruct([2**30], jnp.int32)).compile()
def work(): return int(last(make()))
"""
HANDLE = """
import torch
left = torch.arange(2**16, device="cuda").float().view(256, 256)
def work(): return digest(left @ left)
"""
GRAPH = """
graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
def work():
    with torch.cuda.graph(graph, stream=stream):
        total = torch.full([2**29], 3, device="cuda").mul_(7).sum()
    graph.replay()
    return total.item()
"""
WITH_GIL = """
cuda.start(); cuda._cuda = ctypes.PyDLL("libcuda.so.1")
def work(): return cuda.free(cuda.allocate(4096))
"""
FINDER = """
def work():
    for gib in (2**12, 2**9, 4):
        try: return large(gib)
        except torch.cuda.OutOfMemoryError: pass
    raise MemoryError
"""
TRAINER = """
import torch, transformers as hf
class Steps(hf.TrainerCallback):
    def on_step_end(self, *_, **__): torch.cuda.synchronize(); ends.append(time.perf_counter())
class Texts(torch.utils.data.IterableDataset):
    def __iter__(self):
        for step, length in enumerate(lengths):
            for ids in torch.randint(50257, (8, length), generator=torch.Generator().manual_seed(step)):
                yield {"input_ids": ids, "labels": ids}
def train(chosen):
    global lengths, ends
    lengths, ends = chosen, [time.perf_counter()]
    options = hf.TrainingArguments("out", per_device_train_batch_size=8, max_steps=len(lengths), report_to=[], save_strategy="no", logging_strategy="no", disable_tqdm=True)
    trainer = hf.Trainer(model, options, train_dataset=Texts(), callbacks=[Steps()])
    trainer.remove_callback(hf.PrinterCallback); trainer.train()
    return digest(*model.parameters())
torch.manual_seed(0)
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=4, attn_implementation="eager")).cuda()
train([64, 64])
def work(): return train([64] * 5 + [512] + [64] * 6)
def details(): return [round(b - a, 3) for a, b in zip(ends[3:], ends[4:])]
"""
DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
SPILL = {"VRAMSCOPE_SPILL": "8GiB"}


class Way(NamedTuple):
    code: str
    environment: dict = {}  # noqa: RUF012
    # What the neighbour has: a `cache`, `live` data, live data that it frees after a second as a `job`, or None.
    neighbour: str | None = "cache"
    leave: int = 1024
    # Flags for a compiler, where the job is `short_of_memory.cpp`.
    native: str | None = None
    # The probe's free must come between PyTorch's two attempts, which it does not always.
    is_race: bool = False


WAYS = {
    "PyTorch": Way(TORCH),
    "PyTorch with expandable segments": Way(TORCH, EXPANDABLE),
    "PyTorch with cudaMallocAsync": Way(TORCH, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "CuPy": Way(CUPY),
    "JAX": Way(JAX, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    "a cuBLAS handle": Way(HANDLE, leave=16),
    "a new context": Way("import torch\ndef work(): return torch.ones(8, device='cuda').sum().item()", leave=100),
    "libtorch": Way("warm", native="libtorch"),
    "the CUDA runtime": Way("warm", native="runtime"),
    "a graph's capture": Way(TORCH + GRAPH),
    "a call that holds the GIL": Way(RAW + WITH_GIL),
    "a batch size finder": Way(TORCH + FINDER),
    "PyTorch beside its process's CuPy cache": Way(CUPY + TORCH + "by_cupy(4)", neighbour=None, is_race=True),
    "CuPy beside its process's PyTorch cache": Way(TORCH + CUPY + "large()", neighbour=None),
    "an idle neighbour's live data, with park": Way(TORCH, {"VRAMSCOPE_RESCUE": "park"}, "live"),
    "another job, with wait": Way(TORCH, {"VRAMSCOPE_WAIT": "1min"}, "job"),
    "Trainer's long batch, with spill": Way(TRAINER, SPILL | DETERMINISTIC, None, 2500),
    "Trainer's long batch, with spill and expandable segments": Way(
        TRAINER, SPILL | DETERMINISTIC | EXPANDABLE, None, 2500
    ),
    "libtorch, with spill": Way("warm", SPILL, None, native="libtorch"),
}


def chosen_ways():
    """RESCUE_WAYS is a pattern for their names."""
    return [name for name in WAYS if re.search(os.environ.get("RESCUE_WAYS", ""), name)]


class Outcome(NamedTuple):
    result: object
    seconds: float | None
    details: object = None
    errors: str = ""


def build(lab, kind):
    cuda = Path(shutil.which("nvcc")).resolve().parent.parent
    flags = [f"-I{cuda}/include", f"-L{cuda}/lib64", "-lcudart", f"-Wl,-rpath,{cuda}/lib64"]
    if kind == "libtorch":
        torch = Path(importlib.util.find_spec("torch").origin).parent
        flags += ["-DWITH_LIBTORCH", f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        flags += ["-Wl,--no-as-needed", "-ltorch_cuda", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    command = ["c++", "-std=c++17", PROGRAMS / "short_of_memory.cpp", "-o", lab.folder / kind, *flags]
    assert lab.start(command).wait() == 0
    return lab.folder / kind


class Ballast:
    def __init__(self, lab):
        self.script = lab.script(RAW + BALLAST, probe=False)

    def leave(self, mib):
        self.script.run(f"fill({mib})")

    def clear(self):
        self.script.run("clear()")


class Shortages:
    """All programs start and import their libraries at once, and then take their turns on the GPU."""

    def __init__(self, lab, names, runs):
        """`runs` has "room" for a run with no shortage, "bare" for one with no vramscope, and "rescued"."""
        self.lab, self.pool = lab, lab.cleanups.enter_context(ThreadPoolExecutor(64))
        kinds = {WAYS[name].native for name in names} - {None}
        self.binaries = {kind: self.pool.submit(build, lab, kind) for kind in kinds}
        self.neighbour, self.ballast = self.pool.submit(lab.script, NEIGHBOUR), Ballast(lab)
        self.jobs = {name: {run: self.pool.submit(self.start, WAYS[name], run) for run in runs} for name in names}

    def start(self, way, run):
        options = {"probe": run == "rescued", "stderr": subprocess.PIPE, **QUICK, **way.environment}
        if way.native:
            return self.lab.script(python=self.binaries[way.native].result(), **options)
        imports = [line for line in way.code.splitlines() if line.startswith("import ")]
        return self.lab.script(TIMED + "\n".join(imports), **options)

    def work(self, way, job, is_short):
        neighbour = self.neighbour.result()
        if is_short and way.neighbour == "job":
            neighbour.send("import time; time.sleep(1); live = None; torch.cuda.empty_cache()")
        job.send("_result = timed_work()")
        answer = json.loads(job.process.stdout.readline() or "{}").get("value")
        if is_short and way.neighbour == "job":
            neighbour.receive()
        details = job.value("details()") if answer and "def details" in way.code else None
        return Outcome(*answer or (None, None), details, job.process.communicate(timeout=60)[1])

    def run(self, name):
        """Each run's outcome. One that ran out of memory has no seconds."""
        way, neighbour, outcomes = WAYS[name], self.neighbour.result(), {}
        jobs = {run: job.result() for run, job in self.jobs[name].items()}
        list(self.pool.map(lambda job: job.run(way.code), jobs.values()))
        for run, job in jobs.items():
            if run != "room":
                held = {
                    "cache": "torch.empty(2**33, dtype=torch.uint8, device='cuda')",
                    None: "torch.cuda.empty_cache()",
                }
                neighbour.run(held.get(way.neighbour, "live = None; live = torch.ones(2**30, device='cuda')"))
                self.ballast.leave(way.leave)
            if run == "rescued" and way.neighbour in ("cache", "live"):
                self.wait_for_neighbour(way.neighbour == "cache")
            outcomes[run] = self.work(way, job, run != "room")
            self.ballast.clear()
        assert neighbour.value("kept[-1].item()") == 2**27 - 1
        neighbour.run("live = None; torch.cuda.empty_cache()")
        return outcomes

    def wait_for_neighbour(self, has_cache):
        """Its first look at the counters since it last worked may still end its idleness."""
        neighbour = self.neighbour.result()
        for _ in range(2):
            self.lab.listed(neighbour.pid)
        wait_for_notes(self.lab, neighbour, has_cache=has_cache)
