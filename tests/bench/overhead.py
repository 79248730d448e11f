"""Training that a server with a viewer watches at 10 Hz, beside the same training unwatched.

The training never pauses. The server is stopped and continued in short spells, in pairs of random order. The probe's
budgets also fill while the server is stopped, so the costly readings come twice as often as they would in real use.

A machine's speed drifts by more than the effect, so each step is also set against the median of the five around it. A
reading that holds one step up shows in that excess, and drift does not. It understates where a step takes over 40 ms,
since most steps then have a reading in them.
"""

import bisect
import contextlib
import itertools
import random
import signal
import threading
import time
from statistics import mean, median, stdev

import httpx
from harness.wire import ask, connect

PAIRS = {"launch-bound": 1500, "GPT-2": 600, "100,000 blocks": 1500}
# A server that is continued reads at once, so this has one reading in it. Shorter spells leave less room for drift.
SPELL_SECONDS = 0.098
# The page's pace for a small map, and for each block of a large one, given that the server runs for half of the time.
MAP_SECONDS = 1.2
BLOCK_SECONDS = 100e-6
SMALL = """
model = torch.nn.Sequential(*[torch.nn.Linear(64, 64, device="cuda") for _ in range(8)])
batch = torch.randn(16, 64, device="cuda")
loss = lambda: model(batch).square().mean()
"""
WORKLOADS = {
    "launch-bound": SMALL,
    "GPT-2": """
from transformers import GPT2Config, GPT2LMHeadModel
with torch.device("cuda"): model, batch = GPT2LMHeadModel(GPT2Config()), torch.randint(50000, (8, 512))
loss = torch.autocast("cuda", torch.bfloat16)(lambda: model(batch, labels=batch).loss)
""",
    "100,000 blocks": SMALL + "blocks = [torch.empty(128, device='cuda') for _ in range(100_000)]",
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
        while True:
            text = server.http.get(f"processes/{process}/map").text
            map_times.add(text[:40].partition(",")[0])
            time.sleep(max(MAP_SECONDS, BLOCK_SECONDS * text.count('"state"')))


def judge(ends, start, stop):
    """Of the steps that end in a spell: their number, their seconds, and the seconds of excess."""
    first = bisect.bisect(ends, start)
    last = max(bisect.bisect(ends, stop), first + 1)
    around = [later - earlier for earlier, later in itertools.pairwise(ends[first - 3 : last + 2])]
    steps = around[2:-2]
    return len(steps), sum(steps), sum(steps) - sum(median(around[at : at + 5]) for at in range(len(steps)))


def interval(seconds):
    shares = [one / SPELL_SECONDS for one in seconds]
    return f"{100 * mean(shares):.2f}% ± {196 * stdev(shares) / len(shares) ** 0.5:.2f}"


def compare(ends, pairs):
    """Each pair is a watched spell and one alone. Seconds are added up, since a ratio would overweigh a long step."""
    judged = [[judge(ends, *spell) for spell in pair] for pair in pairs]
    usual = sum(alone[1] for _, alone in judged) / sum(alone[0] for _, alone in judged)
    lost = [watched[1] - alone[1] - usual * (watched[0] - alone[0]) for watched, alone in judged]
    longest = max(later - earlier for earlier, later in itertools.pairwise(ends) if earlier > min(pairs[0])[0])
    return (
        f"{interval(lost)} slower; {interval([watched[2] - alone[2] for watched, alone in judged])} more excess "
        f"(95%, {len(pairs)} pairs, {1 / usual:.0f} steps/s, the longest {1000 * longest:.0f} ms)"
    )


def measure(lab, name):
    script, count = lab.script("import gc, time, torch" + WORKLOADS[name] + LOOP), PAIRS[name]
    server, link, pairs, map_times = lab.serve(), connect(lab, script.pid), [], set()
    process = server.process_of(script.pid, lambda one: one["memory"] and one["memory"][0]["in_use_bytes"])["id"]
    held = lambda: ask(link, "status", events_since=0)["status"]["interpreter_seconds"]  # noqa: E731
    first, seconds = held(), 2 * count * SPELL_SECONDS
    script.send(f"train(time.monotonic() + {seconds + 3})")
    threading.Thread(target=view, args=[server, process, map_times], daemon=True).start()
    time.sleep(1)
    before, started = held(), time.monotonic()
    while time.monotonic() < started + seconds:
        pairs.append({})
        for order in random.sample([signal.SIGSTOP, signal.SIGCONT], 2):
            start = time.monotonic()
            server.process.send_signal(order)
            time.sleep(SPELL_SECONDS)
            pairs[-1][order] = (start, time.monotonic())
    share = (held() - before) / (seconds / 2)
    script.receive()
    ends = script.value("ends")
    for child in (script.process, server.process):
        child.kill()
    return (
        f"{compare(ends, [(pair[signal.SIGCONT], pair[signal.SIGSTOP]) for pair in pairs])}; "
        f"interpreter held {100 * share:.2f}%, and {1000 * first:.0f} ms at first; {len(map_times)} maps in {seconds:.0f} s"
    )


def run(lab):
    return "".join(f"\n  {name}: {measure(lab, name)}" for name in WORKLOADS)
