"""`vramscope holders`, from start to exit, beside a bare `gc.get_referents` walk of the same heap in Python."""

import time
from statistics import median

HEAPS = {
    "dicts": "[{'id': n, 'name': str(n)} for n in range(10**6)]",
    "lists": "[[n] for n in range(10**6)]",
    "dicts with a list": "[{'id': n, 'rows': [n]} for n in range(10**6)]",
    "objects": "[Record(n) for n in range(10**6)]",
}
WALK = """
class Record:
    def __init__(self, n): self.id = n
def walk():
    start, seen, queue = time.perf_counter(), {id(sys.modules)}, collections.deque([sys.modules])
    while queue:
        for referent in gc.get_referents(queue.popleft()):
            if id(referent) not in seen:
                seen.add(id(referent))
                queue.append(referent)
    return time.perf_counter() - start
"""


def run(lab):
    script, lines = lab.script("import collections, gc, time, torch; weights = torch.ones(2**20)" + WALK), []
    for name, heap in HEAPS.items():
        script.run(f"heap = {heap}")
        ours, peers = [], []
        for _ in range(7):
            start = time.perf_counter()
            assert lab.holders(script.pid)[0]["path"] == "weights"
            ours.append(time.perf_counter() - start)
            peers.append(script.value("walk()"))
        lines.append(
            f"a million {name} {median(ours):.2f} s, walk {median(peers):.2f} s, ratio {median(ours) / median(peers):.2f}"
        )
    return "; ".join(lines)
