"""The page, left open on a kernel whose memory changes in every sample. Its timelines are full after five minutes."""

from harness import MIB
from harness.browser import chromium
from harness.parts import PROGRAMS

MINUTES = (2, 6, 9, 12)
CHURN = """
import itertools, time, raw_cuda as cuda
cuda.start()
for size in itertools.cycle(range(2, 400, 38)): held = cuda.allocate(size); time.sleep(0.08); cuda.free(held)
"""


def run(lab):
    lab.use_standin(refuses=False)
    kernel, server, lines = lab.kernel(PYTHONPATH=str(PROGRAMS)), lab.serve(), []
    kernel.client.execute(CHURN)
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{server.link}&process={server.process_of(kernel.pid, lambda one: one['memory'])['id']}")
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")
        for before, minute in zip((0, *MINUTES), MINUTES, strict=False):
            page.wait_for_timeout(60_000 * (minute - before))
            tools.send("HeapProfiler.collectGarbage")
            seen = {one["name"]: one["value"] for one in tools.send("Performance.getMetrics")["metrics"]}
            wasm = page.evaluate(
                "import('./vramscope.js').then((one) => one.default()).then((one) => one.memory.buffer.byteLength)"
            )
            lines.append(
                f"\n  minute {minute}: wasm {wasm / MIB:.1f} MiB, script {seen['JSHeapUsedSize'] / MIB:.1f} MiB, {seen['Nodes']} nodes"
            )
    return "".join(lines)
