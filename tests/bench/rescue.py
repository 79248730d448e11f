"""Whether a job survives each way to run out of memory, with and without vramscope, and what that costs.

Each way runs three times, once each: with room, on a full GPU, and on a full GPU under `vramscope run`. The time lost is
the third run's less the first's. Idle neighbours count after a second. The other figures are medians.

RESCUE_WAYS is a pattern for the names of the ways.
"""

import statistics
import time

from harness.shortages import TORCH, Ballast, Shortages, chosen_ways

REQUESTS = """
import time
def times(work, count):
    found = []
    for _ in range(count):
        started = time.perf_counter(); work(); found.append(time.perf_counter() - started)
    return found
def refused():
    try: large()
    except torch.cuda.OutOfMemoryError: return
    raise AssertionError
def by_driver(): cuda.free(cuda.allocate(64))
def refused_by_driver(): assert cuda._cuda.cuMemAlloc_v2(cuda.byref(cuda.c_void_p()), cuda.c_uint64(2**32)) == 2
import raw_cuda as cuda
"""
WAKES = 5


def verdict(outcome, room):
    if outcome.seconds is None:
        return "dies"
    same = "identical" if outcome.result == room.result else "DIFFERENT"
    return f"survives, {same}, {outcome.seconds - room.seconds:+.2f} s"


def costs(lab):
    scripts, ballast = [lab.script(TORCH + REQUESTS, probe=probe) for probe in (False, True)], Ballast(lab)
    ballast.leave(1024)
    for title, work in [
        ("a refusal", "refused_by_driver"),
        ("PyTorch's error", "refused"),
        ("an allocation", "by_driver"),
    ]:
        rounds = [[script.value(f"times({work}, 20)") for script in scripts] for _ in range(10)]
        bare, probed = (1000 * statistics.median(sum(column, [])) for column in zip(*rounds, strict=True))  # noqa: RUF017
        print(f"  {title}: {bare:.2f} ms with no probe, {probed:.2f} ms with one", flush=True)
    ballast.clear()


def wakes(lab):
    script = lab.script(TORCH + REQUESTS + "kept = torch.ones(2**28, device='cuda'); kept.sum().item()")
    waker = lab.script("import ctypes, raw_cuda as cuda; cuda.call('cuInit', 0)", probe=False)
    restore = (
        f"for it in ('Restore', 'Unlock'): cuda.call('cuCheckpointProcess' + it, {script.pid}, (ctypes.c_uint * 16)())"
    )
    by_call, by_driver = [], []
    for _ in range(WAKES):
        lab.cli("park", script.pid, "--yes")
        time.sleep(0.3)
        by_call += script.value("times(lambda: kept.sum().item(), 1)")
        lab.cli("wake", script.pid)
        lab.cli("park", script.pid, "--yes")
        started = time.perf_counter()
        waker.run(restore)
        by_driver.append(time.perf_counter() - started)
        lab.cli("wake", script.pid)
    call, driver = map(statistics.median, (by_call, by_driver))
    print(
        f"  a parked process's call: {call:.2f} s, of which the driver's restore alone takes {driver:.2f} s", flush=True
    )


def run(lab):
    names = chosen_ways()
    shortages = Shortages(lab, names, ["room", "bare", "rescued"])
    for name in names:
        room, bare, rescued = shortages.run(name).values()
        steps = f" Steps: {rescued.details} for {room.details}" if rescued.details else ""
        print(f"  {name}: {verdict(bare, room)}; with vramscope {verdict(rescued, room)}.{steps}", flush=True)
    costs(lab)
    wakes(lab)
    return f"{len(names)} ways"
