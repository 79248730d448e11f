"""`swap` on the page and in `top`. They need a CUDA build of PyTorch, so they run with the tests of its allocator."""

from harness import MIB, until
from harness.page import in_menu, open_process
from harness.skips import needs_cuda_build
from harness.swaps import SETUP, swapped
from harness.terminal import Terminal
from playwright.sync_api import expect

pytestmark = needs_cuda_build()
PROGRAM = SETUP + "history, box = [take(100) for _ in range(6)], {'a': take(200), 'b': take(60)}"


def test_the_recommended_button_swaps_and_the_holders_row_swaps_back(gpu, cuda, page):
    script, server = gpu.script(PROGRAM, **cuda), gpu.serve(**cuda)
    open_process(page, server, "puppet.py")
    expect(page.get_by_text("can be swapped to host RAM")).to_be_visible()
    page.locator(".buttons .primary").click()
    expect(page.get_by_role("dialog")).to_contain_text("history: the memory moves to host RAM")
    expect(page.get_by_role("dialog")).to_contain_text("Reading them is slower")
    page.get_by_role("dialog").get_by_role("button", name="Swap").click()
    expect(page.locator(".legend")).to_contain_text("Swapped600 MiB")
    expect(in_menu(page, "Kill")).to_be_visible()
    expect(page.get_by_role("button", name="Park")).to_have_count(0)
    page.get_by_role("button", name="600 MiB swapped").click()
    page.get_by_role("button", name="Swap back history").click()
    page.get_by_role("dialog").get_by_role("button", name="Swap back").click()
    expect(page.get_by_text("Returned 600 MiB to the GPU.")).to_be_visible()
    assert (swapped(gpu, script.pid), script.value("marks(*history)")) == (0, [7] * 6)


def test_top_swaps_what_it_recommends_and_swaps_the_selected_row_back(gpu, cuda):
    script = gpu.script(PROGRAM, **cuda)
    before = gpu.nvml(script.pid)
    view = Terminal(gpu, "vramscope", "top", "--interval", "200ms", **cuda)
    view.wait("puppet.py")
    view.press("\r", "S swap")
    view.press("S", "the memory moves to host RAM")
    view.press("y", "Freed 600 MiB")
    view.press(" ", "600 MiB swapped", "Swapped 600 MiB")
    view.press("\x1b[F", "Press W to swap it back")
    view.press("W", "Returned 600 MiB")
    until(lambda: gpu.nvml(script.pid) == before > 860 * MIB)
