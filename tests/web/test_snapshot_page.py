"""Snapshots in the page, and the report's own page."""

import pickle
import re

from harness import until
from harness.browser import drop_files
from harness.page import IN_USE, POOLED, STRANDED, shares
from harness.snapshots import loaded, path, unpacked
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=throw(1)>.py"


def test_it_opens_at_the_error_with_its_verdict_and_the_map_of_any_event(lab, page):
    page.goto(lab.serve(path("fragmented-oom"), "--no-browser", command="open").link)
    expect(page.locator(".finding")).to_contain_text("Out of memory: fragmentation")
    expect(page.locator(".scrubber")).to_contain_text("Event 1569 of 1569: 512 MiB refused")
    until(lambda: shares(page.locator(".pool canvas")).get(STRANDED, 0) > 0.7)
    page.get_by_role("button", name="Peak").click()
    expect(page.locator(".lines")).to_contain_text("at the peak")
    until(lambda: shares(page.locator(".pool canvas")).get(IN_USE, 0) > 0.7)
    page.get_by_label("Event", exact=True).fill("4")
    expect(page.locator(".legend")).to_contain_text("In use512 MiB")
    page.wait_for_url("**event=4")
    page.reload()
    expect(page.locator(".pool")).to_contain_text("512 MiB in 2 segments")


def test_zooming_comes_down_to_single_events_and_a_click_shows_one(lab, page):
    page.goto(lab.serve(path("resnet-leak"), "--no-browser", command="open").link)
    expect(page.locator(".finding").first).to_contain_text("train.py:11")
    expect(page.locator(".by-line li").first).to_contain_text("train.py:11")
    expect(page.locator(".times")).to_contain_text("1.0 s")
    canvas = page.locator(".timeline canvas")
    box = canvas.bounding_box()
    canvas.hover(position={"x": 0.95 * box["width"], "y": 50})
    for _ in range(50):
        page.mouse.wheel(0, -120)
        page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator(".times")).to_contain_text(re.compile(r"1\.\d{4,} s"))
    canvas.click()
    expect(page.locator(".lines")).to_contain_text("at event")


def test_a_dropped_file_opens_a_bad_one_says_why_and_two_are_compared(standin, page):
    snapshot = loaded("graphs-streams")
    for block in (block for segment in snapshot["segments"] for block in segment["blocks"]):
        block["frames"] = [{"filename": MARKUP, "line": 3, "name": "<module>"}]
    page.goto(standin.serve().link)
    expect(page.get_by_role("button", name="Open a PyTorch snapshot")).to_be_visible()
    drop_files(page, {"cut.pickle": unpacked("graphs-streams")[:999]})
    expect(page.get_by_role("alert")).to_contain_text("cut.pickle ends too early")
    drop_files(page, {MARKUP: pickle.dumps(snapshot)})
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".sentence")).to_contain_text("Peaked at 320 MiB")
    expect(page.locator(".pool", has_text="private 1, large")).to_be_visible()

    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Compare with").click()
    chooser.value.set_files(path("resnet-leak"))
    expect(page.locator(".changes li").nth(1)).to_contain_text("train.py:11")
    expect(page.locator(".changes li", has_text=MARKUP)).to_contain_text("+256 MiB")
    assert page.locator("img").count() == 0
    page.set_viewport_size({"width": 250, "height": 800})
    until(lambda: page.evaluate("document.documentElement.scrollWidth") == 250)
    page.get_by_role("link", name="All processes").click()
    expect(page.locator(".device")).to_have_count(2)


def test_the_html_report_needs_no_other_file_and_keeps_names_as_text(lab, page):
    (lab.folder / MARKUP).write_bytes(unpacked("resnet-leak").replace(b"train.py", b"<img>.py"))
    assert "would overwrite" in lab.fails("report", MARKUP, "--html", f"./{MARKUP}")
    lab.cli("report", MARKUP, "--html")
    page.set_content((lab.folder / f"{MARKUP}.html").read_text())
    expect(page.locator("body")).to_contain_text("The memory is allocated at <img>.py:11")
    assert page.locator("img, script, link").count() == 0
    assert shares(page.locator("svg"))[IN_USE] > 0.1


def test_a_process_without_pytorch_on_a_gpu_is_no_snapshot(lab):
    script, server = lab.script("import torch"), lab.serve()
    answer = server.http.get(f"processes/{server.process_of(script.pid)['id']}/snapshot")
    assert (answer.status_code, "vramscope record" in answer.text) == (409, True)


def test_a_file_of_several_gpus_opens_on_the_one_with_the_error(lab, page):
    failed, larger = loaded("fragmented-oom"), loaded("graphs-streams")
    whole = {"address": 1 << 50, "total_size": 1 << 40, "device": 1, "stream": 0, "segment_type": "large"}
    block = {"size": 1 << 40, "requested_size": 1 << 40, "state": "active_allocated", "frames": []}
    failed["segments"] += [one | {"device": 1} for one in larger["segments"]] + [whole | {"blocks": [block]}]
    failed["device_traces"] = [failed["device_traces"][0], larger["device_traces"][0]]
    (lab.folder / "two").write_bytes(pickle.dumps(failed))
    peaks = [device["peak_bytes"] for device in lab.json("report", "two")["devices"]]
    assert peaks[0] < peaks[1]
    assert lab.cli("report", "two").startswith("Out of memory: fragmentation. GPU 0:")
    page.goto(lab.serve("two", "--no-browser", command="open").link)
    expect(page.locator(".finding")).to_contain_text("Out of memory: fragmentation")
    page.get_by_role("button", name="GPU 1").click()
    expect(page.locator(".sentence")).to_contain_text("TiB")
    expect(page.locator(".sentence")).not_to_contain_text("No leak and no error")
    page.get_by_role("button", name="Out of memory: fragmentation on GPU 0").click()
    expect(page.locator(".finding")).to_be_visible()


def test_peak_brings_a_zoomed_chart_to_the_peak(lab, page):
    page.goto(lab.serve(path("resnet-leak"), "--no-browser", command="open").link + "&span=0.01&end=0.02")
    expect(page.locator(".lines")).to_contain_text("at the peak")
    expect(page.locator(".mark.peak")).to_be_hidden()
    page.get_by_role("button", name="Peak").click()
    expect(page.locator(".mark.peak span")).to_be_visible()
    assert "span=0.01" in page.url


def test_every_colour_of_a_recordings_report_is_in_its_legend(standin, page):
    standin.script(POOLED), standin.script(POOLED, probe=False)
    standin.cli("record", "both.jsonl", "--duration", "2s")
    page.set_content(standin.cli("report", "both.jsonl", "--html", "-"))
    styles = "(all, name) => all.map(one => getComputedStyle(one)[name])"
    drawn = {
        *page.locator("path").evaluate_all(styles, "fill"),
        *page.locator("span:empty").evaluate_all(styles, "backgroundColor"),
    }
    assert len(drawn) == 6
    assert drawn == set(page.locator("span[style^=color]").evaluate_all(styles, "color"))
