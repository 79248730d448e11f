"""The page, in real Chromium: what it draws, and what its buttons do."""

import io
import re

import pytest
from harness import MIB, until
from harness.browser import age_maps
from harness.page import CACHED, CONTEXT, IN_USE, POOLED, STRANDED, UNCLAIMED, in_menu, open_process, shares
from harness.recordings import NOTEBOOKS
from PIL import Image
from playwright.sync_api import expect


def replay(page, lab, seconds=26):
    """A recording's first notebook, paused where it is stuck."""
    page.goto(lab.serve(NOTEBOOKS, "--no-browser", command="open").link)
    page.get_by_label("Moment").fill(str(seconds))
    page.get_by_role("row").get_by_role("link", name="finetune.ipynb").click()


def test_the_ledger_is_drawn_to_scale_and_a_button_frees_what_it_says(standin, page):
    script, server = standin.script(POOLED), standin.serve()
    open_process(page, server, "puppet.py")
    assert "token" not in page.url
    expect(page.locator(".sentence")).to_have_text(
        "Holds 1.7 GiB, of which 992 MiB can be freed without losing a variable."
    )
    timeline = page.locator(".timeline canvas")
    drawn = until(lambda: (seen := shares(timeline, 0.995)).get(CACHED) and seen)
    assert drawn[CACHED] / drawn[CONTEXT] == pytest.approx(992 / 518, rel=0.05)
    assert drawn[UNCLAIMED] / drawn[CONTEXT] == pytest.approx(200 / 518, rel=0.05)
    assert timeline.evaluate("canvas => canvas.width / canvas.clientWidth") == 2
    pool = page.locator(".pool", has_text="cuda pool")
    expect(pool).to_contain_text("largest request that fits")
    drawn = shares(pool.locator("canvas"))
    assert drawn[CACHED] > 0.8
    assert drawn[IN_USE] == pytest.approx(drawn[STRANDED], rel=0.05)

    page.get_by_role("button", name="Empty cache 992 MiB").click()
    expect(page.locator(".outcome")).to_contain_text("Freed 992 MiB by NVML's count")
    assert standin.nvml(script.pid) == 750 * MIB
    expect(page.locator(".mark.action")).to_have_text("Empty cache")
    label, plot = page.locator(".mark.action span").bounding_box(), timeline.bounding_box()
    assert label["x"] + label["width"] <= plot["x"] + plot["width"] + 3
    until(lambda: CACHED not in shares(timeline, 0.995) and CACHED not in shares(pool.locator("canvas")))


def test_a_map_that_is_behind_says_so_until_it_has_caught_up(standin, page):
    standin.script(POOLED)
    age_maps(page, 200)
    open_process(page, standin.serve(), "puppet.py")
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.status == 204)
    expect(page.locator(".map header")).to_contain_text("As of 3 min ago")
    expect(page.locator(".pool", has_text="cuda pool")).to_be_visible()
    page.unroute_all(behavior="wait")
    expect(page.locator(".map header")).to_contain_text("One row for each segment")


def test_reset_asks_first_waits_visibly_and_can_be_cancelled(lab, page):
    kernel = lab.kernel(JPY_SESSION_NAME="fit.ipynb")
    kernel.run("import torch; model = torch.nn.Linear(2048, 2048, bias=False); rate = 3")
    open_process(page, lab.serve(), "fit.ipynb")
    reset, dialog = page.get_by_role("button", name="Reset 16 MiB"), page.get_by_role("dialog")
    reset.click()
    expect(dialog.locator(".losses")).to_have_text("16 MiBmodelwith 1 layer, 1 parameter")
    page.keyboard.press("Escape")
    with kernel.busy():
        reset.click()
        dialog.get_by_role("button", name="Reset").click()
        page.locator(".waiting", has_text="waits for the running cell").get_by_role("button", name="Cancel").click()
        expect(page.locator(".outcome")).to_contain_text("Cancelled")
    with kernel.busy(before="model.weight.sum();"):
        reset.click()
        dialog.get_by_role("button", name="Reset").click()
        expect(page.locator(".waiting")).to_be_visible()
    expect(page.locator(".outcome")).to_contain_text("Freed 16 MiB")
    assert kernel.value("['model' in globals(), rate]") == [False, 3]


def test_holders_follow_the_cells_can_be_dropped_and_their_names_stay_text(lab, page):
    name = "<img src=x onerror=throw(1)>"
    kernel = lab.kernel(JPY_SESSION_NAME=name)
    open_process(page, lab.serve(), name)
    kernel.run(f"import numpy; table = {{{name!r}: numpy.ones(2**21), 'b': numpy.ones(2**20)}}")
    kernel.run("(lambda batch: 1 / 0)(numpy.ones(2**20))", may_fail=True)
    expect(page.locator(".sentence")).to_contain_text("8 MiB can be freed")
    expect(page.locator(".mark.error")).to_have_text("ZeroDivisionError")
    page.locator(".pick", has_text=f"table['{name}']").press("Enter")
    expect(page.locator(".part")).to_have_text([f"16 MiBtable['{name}']", "8 MiBtable['b']"])
    page.get_by_role("button", name="Drop table", exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name="Drop").click()
    expect(page.locator(".outcome")).to_contain_text("last traceback → <lambda>() → batch")
    expect(page.locator(".pick", has_text="table")).to_have_count(0)
    assert page.locator("img").count() == 0


def test_a_process_with_no_probe_says_how_to_get_one_and_can_be_killed(standin, page):
    script = standin.script(POOLED, probe=False)
    open_process(page, standin.serve(), "puppet.py")
    expect(page.locator(".notice")).to_contain_text("vramscope run")
    expect(page.locator(".legend dd")).to_have_text(["unknown"] * 5 + ["1.7 GiB"])
    in_menu(page, "Kill 1.7 GiB").click()
    page.get_by_role("dialog").get_by_role("button", name="Kill").click()
    expect(page.locator(".outcome")).to_contain_text("Freed 1.7 GiB")
    expect(page.locator(".sentence")).to_contain_text("has exited")
    assert script.process.wait() < 0


def test_the_table_sorts_and_groups_ranks(standin, page):
    standin.script(POOLED)
    for rank in "01":
        standin.script("import raw_cuda; raw_cuda.start()", RANK=rank, CUDA_VISIBLE_DEVICES=rank)
    page.goto(standin.serve("--read-only").link)
    expect(page.locator(".device")).to_have_count(2)
    about = page.locator("td.name small")
    expect(about).to_have_text([re.compile(pattern) for pattern in (r"\d$", "2 workers", "rank 0", "rank 1")])
    page.get_by_role("button", name="Memory").click()
    expect(about.first).to_contain_text("2 workers")
    page.locator(".slices a").first.click()
    expect(in_menu(page, "Kill")).to_be_disabled()


def test_it_reconnects_by_itself_and_asks_for_a_token_that_it_lacks(standin, page):
    script, first = standin.script(POOLED), standin.serve(VRAMSCOPE_TOKEN="a&b#c")
    page.goto(first.url)
    page.get_by_label("Token").fill(first.link)
    page.keyboard.press("Enter")
    page.get_by_role("row").get_by_role("link").click()
    first.process.kill()
    expect(page.locator(".status")).to_have_text("Reconnecting")
    script.run("cuda.allocate(1024)")
    standin.serve(port=first.port, VRAMSCOPE_TOKEN="a&b#c")
    expect(page.locator(".sentence")).to_contain_text("Holds 2.7 GiB")


def test_with_no_gpu_it_says_so_and_replays_a_labelled_recording(no_gpu, page):
    page.goto(no_gpu.serve().link)
    expect(page.get_by_label("Recording")).to_contain_text(re.compile("NVIDIA H.00.*This machine has no GPU"))
    page.get_by_role("button", name="Overview").click()
    expect(page.get_by_role("row")).to_have_count(5)
    page.get_by_role("link", name="Show this machine").click()
    expect(page.locator(".notice")).to_contain_text("Install the driver")
    expect(page.locator(".empty")).to_contain_text("Nothing holds GPU memory")


def test_a_holder_lights_its_blocks_and_a_block_names_its_holder(no_gpu, page):
    replay(page, no_gpu)
    canvas = page.locator(".pool canvas").first
    whole = until(lambda: shares(canvas).get(IN_USE))
    page.locator(".pick", has_text="Out[4]").click()
    lit = until(lambda: (seen := shares(canvas).get(IN_USE, 0)) < whole / 4 and seen)
    assert lit > 0.03
    image = Image.open(io.BytesIO(canvas.screenshot())).convert("RGB")
    rows = [y for y in range(image.height) if image.getpixel((40, y)) == IN_USE]
    canvas.hover(position={"x": 20, "y": rows[len(rows) // 2] / 2})
    expect(page.locator(".tooltip")).to_contain_text("In use3.0 GiBOut[4]")
    page.mouse.wheel(0, -120)
    canvas.press("ArrowDown")
    before = canvas.screenshot()
    canvas.press("0")
    until(lambda: canvas.screenshot() != before)


def test_a_link_keeps_the_view_and_the_timeline_zooms_and_pans(no_gpu, page):
    replay(page, no_gpu)
    timeline = page.locator(".timeline canvas")
    timeline.hover(position={"x": 400, "y": 100})
    expect(page.locator(".tooltip")).to_contain_text("Stranded")
    page.mouse.wheel(0, -120)
    page.wait_for_url(re.compile("span="))
    zoomed = page.url
    timeline.press("ArrowRight")
    page.wait_for_url(lambda url: url != zoomed)
    ticks, sentence = page.locator(".times").inner_text(), page.locator(".sentence").inner_text()
    page.reload()
    expect(page.locator(".sentence")).to_have_text(sentence, use_inner_text=True)
    expect(page.locator(".times")).to_have_text(ticks, use_inner_text=True)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_views_fit_in_250_pixels_in_either_theme(no_gpu, page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 250, "height": 800})
    replay(page, no_gpu)
    page.locator(".pick").first.click()
    for _ in ("process", "host"):
        assert page.evaluate("document.documentElement.scrollWidth") == 250
        background = Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((2, 400))
        assert (background < 128) == (scheme == "dark")
        page.locator(".brand").click()
        expect(page.locator(".device")).to_be_visible()


def test_a_click_is_not_lost_when_the_browser_is_slow_to_announce_it(no_gpu, page):
    page.add_init_script("addEventListener('hashchange', event => event.stopImmediatePropagation())")
    replay(page, no_gpu)
    expect(page.locator(".sentence")).to_contain_text("can be freed")


def test_an_empty_gpu_looks_empty(standin, page):
    page.goto(standin.serve().link)
    expect(page.locator(".sizes").first).to_contain_text("2 GiB")


def test_parking_history_and_the_log_are_on_the_page(standin, page):
    gone, script, first = standin.script(POOLED, probe=False), standin.script(POOLED), standin.serve()
    first.process_of(gone.pid, bool)
    gone.process.kill()
    until(lambda: first.get("history/processes")["processes"])
    first.process.kill()
    open_process(page, standin.serve(), "puppet.py")
    in_menu(page, "Park 1.7 GiB").click()
    page.get_by_role("dialog").get_by_role("button", name="Park").click()
    expect(page.locator(".sentence")).to_have_text(
        "Parked, with 1.7 GiB in host RAM. The process wakes at its next CUDA call."
    )
    expect(page.locator(".outcome")).to_contain_text("by the page or the API")
    expect(page.locator(".announcement")).to_have_count(0)
    page.get_by_role("button", name="Wake 1.7 GiB").click()
    expect(page.locator(".sentence")).to_contain_text("Holds 1.7 GiB")
    script.run("cuda.allocate(2)")

    page.locator(".brand").click()
    expect(page.locator(".past", has_text="Actions").locator("li b")).to_have_text(
        ["Wake: puppet.py", "Park: puppet.py"]
    )
    page.locator(".past", has_text="peak 1.7 GiB").get_by_role("link").click()
    expect(page.locator(".sentence")).to_contain_text("The process has exited")
    until(
        lambda: len(shares(page.locator(".timeline canvas"))) > 2 and page.locator(".sizes", has_text="1.5 GiB").count()
    )


def test_a_pasted_message_and_an_errors_evidence_get_their_verdict(standin, page):
    standin.script("import raw_cuda as cuda; cuda.start(); cuda.allocate(13000)", probe=False)
    failing = standin.script(POOLED)
    failing.send("import sys; sys.last_value = MemoryError('Out of memory allocating 4,294,967,296 bytes'); sys.exit()")
    failing.process.wait()
    page.goto(standin.serve("--no-browser", command="open").link)
    expect(page.locator(".finding.failure")).to_contain_text("other processes hold the memory")
    expect(page.locator(".mark.alarm")).to_have_count(1)
    page.locator(".brand").click()
    page.get_by_label("Explain an out-of-memory message").fill("<b>CUDA out of memory. Tried to allocate 900.00 GiB")
    expect(page.locator(".finding h3")).to_have_text("Out of memory: the request is too large")


def test_the_page_offers_to_attach_and_then_to_free_a_part(standin, page):
    model = "import torch; model = torch.nn.Linear(1024, 1024); model.cache = [torch.ones(2**21) for _ in range(4)]; model.last = torch.ones(2**20)"
    script, server = standin.script(f"{POOLED}; {model}", probe=False), standin.serve()
    open_process(page, server, "puppet.py")
    expect(page.locator(".offer")).to_contain_text("The process has no probe")
    assert not standin.listed(script.pid)["attached"]
    page.get_by_role("button", name="Attach").click()
    page.get_by_role("button", name="CPU").click()
    expect(page.locator(".sentence")).to_contain_text("there is no safe action to recommend")
    expect(page.locator(".holders .main-part").first).to_have_text("32 MiB in model.cache")
    expect(page.locator(".holders button.danger, button.primary:visible")).to_have_count(0)
    page.locator(".holders .pick").first.click()
    page.get_by_role("button", name="Drop model.last").click()
    expect(page.get_by_role("dialog")).to_contain_text("model.last, which is deleted")
    page.get_by_role("dialog").get_by_role("button", name="Drop").click()
    expect(page.locator(".outcome")).to_contain_text("Freed 4 MiB")
    page.get_by_role("button", name="Clear model.cache").first.click()
    page.get_by_role("dialog").get_by_role("button", name="Clear").click()
    expect(page.locator(".outcome")).to_contain_text("Freed 32 MiB")
    assert script.value("[model.cache, hasattr(model, 'last'), len(model(torch.ones(1024)))]") == [[], False, 1024]
