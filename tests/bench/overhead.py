"""Training that a server with a viewer watches at 10 Hz, or that `record` does, beside the same training unwatched.

The training never pauses. The watcher is stopped, and continued for one of two adjacent spells, chosen at random. It then
takes exactly one reading. The slowdown is the time that the watched spell loses, over the 0.1 s between real readings.
A machine's speed drifts by more than the effect, so a spell is as short as a reading and the job's steps allow. What the
probe does by the clock is charged to fewer readings than in real use, which overstates it.

Each step is also set against the median of the five around it. A reading that holds one step up shows in that excess,
and drift does not. It understates where a step takes over 40 ms, since most steps then have a reading in them.

The job with no probe is a control: what it loses is the cost of NVML's calls and of the watcher's waking.

A large map is read too rarely to fall in a run. So afterwards, `vramscope ps` has it read once, and the longest step
around that reading is the pause.

OVERHEAD_SECONDS is the time for each job, and OVERHEAD_JOBS a pattern for their names.
"""

import bisect
import contextlib
import itertools
import os
import random
import re
import signal
import threading
import time
from statistics import mean, median, stdev
from typing import NamedTuple

import httpx
from harness import until
from harness.wire import ask, connect

PERIOD_SECONDS = 0.1
# The page's pace for a small map, and for each block of a large one.
MAP_SECONDS = 0.7
BLOCK_SECONDS = 50e-6
SMALL = """
model = torch.nn.Sequential(*[torch.nn.Linear(64, 64, device="cuda") for _ in range(8)])
batch = torch.randn(16, 64, device="cuda")
loss = lambda: model(batch).square().mean()
"""
GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel
with torch.device("cuda"): model, batch = GPT2LMHeadModel(GPT2Config()), torch.randint(50000, (8, 512))
loss = torch.autocast("cuda", torch.bfloat16)(lambda: model(batch, labels=batch).loss)
"""


class Job(NamedTuple):
    code: str
    spell_seconds: float = 0.03
    is_recorded: bool = False
    allocator: str = ""
    has_probe: bool = True
    has_large_map: bool = False


JOBS = {
    "launch-bound": Job(SMALL),
    "launch-bound with CuPy": Job(SMALL + "import cupy; held = cupy.empty(2**28, 'u1')"),
    "launch-bound with JAX": Job(SMALL + "import jax; held = jax.numpy.ones(2**26)"),
    "launch-bound on cudaMallocAsync": Job(SMALL, allocator="backend:cudaMallocAsync"),
    "launch-bound and recorded": Job(SMALL, is_recorded=True),
    "launch-bound with no probe": Job(SMALL, is_recorded=True, has_probe=False),
    "GPT-2": Job(GPT2, 0.098),
    "100,000 blocks": Job(
        SMALL + "blocks = [torch.empty(128, device='cuda') for _ in range(100_000)]", 0.098, has_large_map=True
    ),
}
LOOP = """
optimizer, ends = torch.optim.AdamW(model.parameters(), lr=1e-6), []
def train(until):
    while not ends or ends[-1] < until:
        optimizer.zero_grad(); value = loss(); value.backward(); optimizer.step(); value.item()
        ends.append(time.monotonic())
torch.autograd.set_multithreading_enabled(False)
train(time.monotonic() + 1); gc.collect(); gc.disable()
"""


def view(server, process, map_times):
    """Does what an open page does: follows the stream, and asks for the map."""

    def follow():
        with contextlib.suppress(Exception), server.stream(ping_interval=None) as stream:
            sum(1 for _ in stream)

    threading.Thread(target=follow, daemon=True).start()
    with contextlib.suppress(httpx.HTTPError, RuntimeError):
        query = ""
        while True:
            if text := server.http.get(f"processes/{process}/map{query}").text:
                map_times.add(text[:40].partition(",")[0])
                revision = re.search(r'"revision":(\d+)', text[:80])
                query = f"?known={revision[1]}" if revision else ""
            time.sleep(max(MAP_SECONDS, BLOCK_SECONDS * text.count('"state"')))


def judge(ends, start, stop):
    """Of the steps that end in a spell: their number, their seconds, and the seconds of excess."""
    first = bisect.bisect(ends, start)
    last = max(bisect.bisect(ends, stop), first + 1)
    around = [later - earlier for earlier, later in itertools.pairwise(ends[first - 3 : last + 2])]
    steps = around[2:-2]
    return len(steps), sum(steps), sum(steps) - sum(median(around[at : at + 5]) for at in range(len(steps)))


def interval(seconds, period):
    shares = [one / period for one in seconds]
    return f"{100 * mean(shares):.2f}% ± {196 * stdev(shares) / len(shares) ** 0.5:.2f}"


def compare(ends, pairs, period=PERIOD_SECONDS):
    """Each pair is a watched spell and one alone. Seconds are added up, since a ratio would overweigh a long step."""
    judged = [[judge(ends, *spell) for spell in pair] for pair in pairs]
    usual = sum(alone[1] for _, alone in judged) / sum(alone[0] for _, alone in judged)
    lost = [watched[1] - alone[1] - usual * (watched[0] - alone[0]) for watched, alone in judged]
    longest = max(later - earlier for earlier, later in itertools.pairwise(ends) if earlier > min(pairs[0])[0])
    return (
        f"{interval(lost, period)} slower; {interval([watched[2] - alone[2] for watched, alone in judged], period)} more excess "
        f"(95%, {len(pairs)} pairs, {1 / usual:.0f} steps/s, the longest {1000 * longest:.0f} ms)"
    )


def start_watcher(lab, job, pid, map_times):
    if job.is_recorded:
        return lab.command("record", f"{pid}.jsonl.gz")
    server = lab.serve()
    process = server.process_of(pid, lambda one: one["memory"] and one["memory"][0]["in_use_bytes"])["id"]
    threading.Thread(target=view, args=[server, process, map_times], daemon=True).start()
    return server.process


def map_pause(lab, script):
    script.run("ends.clear()")
    script.send("train(time.monotonic() + 2)")
    time.sleep(0.5)
    lab.ledger(script.pid)
    script.receive()
    return max(later - earlier for earlier, later in itertools.pairwise(script.value("ends")))


def measure(lab, job, seconds):
    settings = {"PYTORCH_CUDA_ALLOC_CONF": job.allocator, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    script = lab.script("import gc, time, torch" + job.code + LOOP, probe=job.has_probe, **settings)
    pairs, map_times, libraries, held = [], set(), ["no probe"], lambda: 0.0
    if job.has_probe:
        libraries = [share["library"] for share in until(lambda: lab.ledger(script.pid)["libraries"])]
        link = connect(lab, script.pid)
        held = lambda: ask(link, "status", events_since=0)["status"]["interpreter_seconds"]  # noqa: E731
    watcher = start_watcher(lab, job, script.pid, map_times)
    script.send(f"train(time.monotonic() + {seconds + 2})")
    time.sleep(1)
    before, started = held(), time.monotonic()
    while time.monotonic() < started + seconds:
        watcher.send_signal(signal.SIGSTOP)
        # Its next reading is due by then, whichever spell it gets.
        time.sleep(PERIOD_SECONDS + 0.005 - job.spell_seconds)
        pairs.append({})
        for order in random.sample([signal.SIGSTOP, signal.SIGCONT], 2):
            start = time.monotonic()
            watcher.send_signal(order)
            time.sleep(job.spell_seconds)
            pairs[-1][order] = (start, time.monotonic())
    share = (held() - before) / (len(pairs) * PERIOD_SECONDS)
    script.receive()
    ends = script.value("ends")
    watcher.kill()
    pause = f"; a reading of the map pauses it for {1000 * map_pause(lab, script):.0f} ms" if job.has_large_map else ""
    script.process.kill()
    return (
        f"{compare(ends, [(pair[signal.SIGCONT], pair[signal.SIGSTOP]) for pair in pairs])}; "
        f"GIL held {100 * share:.3f}%; {len(map_times)} maps in {seconds} s; {', '.join(libraries)}{pause}"
    )


def run(lab):
    seconds, pattern = int(os.environ.get("OVERHEAD_SECONDS", "120")), os.environ.get("OVERHEAD_JOBS", "")
    names = [name for name in JOBS if re.search(pattern, name)]
    for name in names:
        print(f"  {name}: {measure(lab, JOBS[name], seconds)}", flush=True)
    return f"{len(names)} jobs"
