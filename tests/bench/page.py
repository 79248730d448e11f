"""The page: its size, its first picture, and its frames on a map of 100,000 blocks."""

import pickle
import random
import time
from statistics import median, quantiles

from harness import MIB
from harness.browser import chromium

IS_DRAWN = """() => {
    const canvas = document.querySelector(".timeline canvas");
    return canvas?.width > 400 && canvas.getContext("2d").getImageData(canvas.width - 3, canvas.height - 2, 1, 1).data[3] > 150;
}"""
# Each gesture's time: the page's own work, and the painting of the canvas, which reading a pixel forces.
GESTURES = """async (selector) => {
    const canvas = document.querySelector(selector), box = canvas.getBoundingClientRect(), times = [];
    const at = { clientX: box.left + 0.6 * box.width, clientY: box.top + 0.4 * box.height, bubbles: true, cancelable: true };
    const wheel = (deltaY) => new WheelEvent("wheel", { deltaY, ...at });
    const key = (key) => new KeyboardEvent("keydown", { key, bubbles: true });
    for (const make of [() => wheel(-60), () => key("ArrowLeft"), () => wheel(-60), () => key("ArrowRight"), () => wheel(60), () => wheel(60)]) {
        for (let step = 0; step < 25; step++) {
            await new Promise(requestAnimationFrame);
            const start = performance.now();
            canvas.dispatchEvent(make());
            for (let turn = 0; turn < 50; turn++) await null;
            canvas.getContext("2d").getImageData(0, 0, 1, 1);
            canvas.getBoundingClientRect();
            times.push(performance.now() - start);
        }
        await new Promise((done) => setTimeout(done, 300));
    }
    return times;
}"""


def many_blocks():
    block = lambda: {"size": 20480, "state": random.choice(["active_allocated", "inactive"])}  # noqa: E731
    return [{"address": (at + 1) * 4 * MIB, "blocks": [block() for _ in range(100)]} for at in range(1000)]


def run(lab):
    lab.use_standin(refuses=False)
    lab.script("import raw_cuda as cuda; cuda.start(); cuda.allocate(4000)")
    (lab.folder / "blocks").write_bytes(pickle.dumps(many_blocks()))
    server, firsts = lab.serve(), []
    with chromium() as browser:
        for _ in range(7):
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            time.sleep(1)
            page.goto(server.link, wait_until="commit")
            firsts.append(page.wait_for_function(f"() => ({IS_DRAWN})() && performance.now()").json_value())
            size = page.evaluate("performance.getEntries().reduce((sum, one) => sum + (one.encodedBodySize ?? 0), 0)")
            page.close()
        page = browser.new_page(viewport={"width": 1280, "height": 900}, device_scale_factor=2)
        page.goto(lab.serve("blocks", "--no-browser", command="open").link)
        page.wait_for_selector(".pool canvas")
        frames = page.evaluate(GESTURES, ".pool canvas")
    return (
        f"{size / 1000:.0f} kB; first picture {median(firsts):.0f} ms; a frame of the map "
        f"{median(frames):.1f} ms (median), {quantiles(frames, n=20)[-1]:.1f} ms (95%)"
    )
