"""The built-in recording tells its story in the page."""

import re

from harness.recordings import DEMO, written_records
from playwright.sync_api import expect

HELLO, *RECORDS = written_records(DEMO)


def at_caption(page, server, number):
    caption = HELLO["captions"][number]
    about = f"&process={caption['process']}" if caption["process"] else ""
    page.goto(f"{server.link}&source=demo&at={caption['time'] + 2}{about}")
    expect(page.locator(".caption")).to_have_text(caption["text"].replace("`", ""))


def test_each_caption_stands_above_what_it_talks_about(no_gpu, page):
    server, first_button = no_gpu.serve(), page.locator(".buttons > button").first
    at_caption(page, server, 2)
    expect(first_button).to_contain_text("Reclaim")
    expect(page.locator(".pick").first).to_contain_text("last traceback")
    expect(page.locator(".cells li").first).to_contain_text("In [3]")
    expect(page.locator(".owners")).to_contain_text("PyTorch's allocator")
    at_caption(page, server, 4)
    expect(page.locator(".finding h3")).to_have_text("Leak")
    expect(page.locator(".finding")).to_contain_text(re.compile(r"vramscope holders \d+"))
    expect(first_button).to_have_attribute("title", "Swap service.results")
    at_caption(page, server, 5)
    expect(page.locator(".legend")).to_contain_text("Swapped")
    at_caption(page, server, 6)
    expect(page.locator(".peak-card")).to_contain_text("With a batch of 32, the step peaks at")
    at_caption(page, server, 8)
    expect(page.locator(".mark.action")).to_have_text("Rescued")


def test_the_view_follows_the_story_until_the_user_looks_elsewhere(no_gpu, page):
    page.goto(no_gpu.serve().link)
    expect(page.locator("h1")).to_have_text("finetune.ipynb")
    page.get_by_role("group", name="Chapter").get_by_role("button", name="Peak").click()
    expect(page.locator(".peak-card .verdict")).to_be_in_viewport()
    expect(page.locator(".caption")).to_be_in_viewport()
    page.get_by_role("button", name="Autocast").click()
    expect(page.locator(".caption")).to_contain_text("does not fit")
    expect(page.locator(".peak-card .range")).to_be_visible()
    page.get_by_role("button", name="Leak").click()
    expect(page.locator("h1")).to_have_text("serve.py")
    page.get_by_role("link", name="All processes").click()
    page.get_by_role("row").get_by_role("link", name="explore.ipynb").click()
    expect(page.locator(".caption")).to_contain_text("Swap moved")
    expect(page.locator("h1")).to_have_text("explore.ipynb")
    page.get_by_role("button", name="Show me").click()
    expect(page.locator("h1")).not_to_have_text("explore.ipynb")


def test_a_range_is_drawn_as_a_band_and_a_row_of_tensors_has_their_total(no_gpu, page):
    at_caption(page, no_gpu.serve(), 6)
    card = page.locator(".peak-card")
    card.get_by_role("button", name="Autocast").click()
    page.wait_for_url(re.compile("what_if="))
    page.reload()
    expect(card).to_contain_text("This prediction is a range")
    (peak,) = [record["peak"] for record in RECORDS if record["type"] == "peak"]
    (autocast,) = [one for one in peak["what_if"] if one["change"] == "autocast"]
    pixels = 190 * (autocast["high_bytes"] - autocast["low_bytes"]) / peak["limit_bytes"]
    assert abs(card.locator(".range").bounding_box()["height"] - pixels) < 3
    card.get_by_role("button", name="Batch of 64").click()
    expect(card.locator(".range")).to_have_count(0)
    expect(card).to_contain_text(re.compile(r"3\.4 GiB\s*24 × float32\[32, 16, 384, 64\] 144 MiB each"))


def test_the_story_fits_in_250_pixels(no_gpu, page):
    page.set_viewport_size({"width": 250, "height": 800})
    server = no_gpu.serve()
    for number in (0, 4, 6):
        at_caption(page, server, number)
        assert page.evaluate("document.documentElement.scrollWidth") == 250


def test_a_quiet_server_that_seems_idle_for_a_moment_is_shown_as_active(no_gpu, page):
    samples = ((record["time"], process) for record in RECORDS for process in record.get("processes", []))
    time, process = next(
        it for it in samples if it[1]["name"] == "serve.py" and 0 < it[0] - (it[1]["idle_since"] or 0) < 3
    )
    page.goto(f"{no_gpu.serve().link}&source=demo&at={time}&process={process['id']}")
    expect(page.locator(".facts")).to_contain_text("Active")
