"""From an allocation in a busy kernel to the record that shows it at a stream client."""

import random
import time
from statistics import median

from harness import MIB
from harness.parts import records

CHANGES = 100
STEP = 64 * MIB


def run(lab):
    script, server = lab.script("import time, torch; kept = []; x = torch.ones(64, device='cuda')"), lab.serve()
    process = server.process_of(script.pid)["id"]
    script.run(
        "import threading\ndef spin():\n    while True: x.add_(1)\nthreading.Thread(target=spin, daemon=True).start()"
    )
    delays = []
    with server.stream(max_queue=None) as stream:
        changed = (one for record in records(stream) for one in record.get("memory", []) + record.get("processes", []))
        in_use = (one["memory"][0]["in_use_bytes"] or 0 for one in changed if one["id"] == process)
        for count in range(1, CHANGES + 1):
            time.sleep(random.uniform(0, 0.1))
            start = script.value(
                f"(time.time(), kept.append(torch.empty({STEP}, dtype=torch.uint8, device='cuda')))[0]"
            )
            next(seen for seen in in_use if seen >= count * STEP)
            delays.append(1000 * (time.time() - start))
    return f"median {median(delays):.0f} ms, worst {max(delays):.0f} ms of {CHANGES} changes"
