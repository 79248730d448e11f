"""A process's screen has one recommendation, and none of its figures is stale without saying so."""

import re
import signal

from harness import MIB, until
from harness.page import POOLED, TWO_GPUS, in_menu, open_process
from harness.parts import PROGRAMS
from playwright.sync_api import expect

STUCK = "import numpy; kept = numpy.ones(2**20); (lambda batch: 1 / 0)(numpy.ones(2**21))"


def test_one_button_is_recommended_and_the_menu_separates_safe_from_deleting(standin, page):
    standin.script(POOLED)
    open_process(page, standin.serve(), "puppet.py")
    expect(page.locator(".hero").get_by_role("button")).to_have_text([re.compile("^Empty cache"), re.compile("^Reset")])
    expect(page.locator(".hero .primary")).to_have_text("Empty cache 992 MiB")
    page.get_by_label("More actions").press("Enter")
    groups = {"Safe for your data": ["Reclaim"], "Moving, with some risk": ["Compact", "Park"], "Deleting": ["Kill"]}
    for title, names in groups.items():
        buttons = page.get_by_role("group", name=title).get_by_role("button")
        expect(buttons).to_have_text([re.compile(f"^{name}") for name in names])
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Kill")).to_be_hidden()
    expect(in_menu(page, "Kill")).to_be_visible()
    page.locator(".sentence").click()
    expect(page.get_by_role("button", name="Kill")).to_be_hidden()
    in_menu(page, "Kill").press("Tab")
    expect(page.get_by_role("button", name="Kill")).to_be_hidden()
    in_menu(page, "Park").press("Enter")
    page.get_by_role("dialog").get_by_role("button", name="Cancel").click()
    expect(page.get_by_label("More actions")).to_be_focused()


def test_a_confirmation_that_a_new_gpu_outdates_is_withdrawn_with_a_reason(standin, page):
    script = standin.script("import numpy; kept = numpy.ones(2**20)")
    open_process(page, standin.serve(), "puppet.py")
    page.get_by_role("button", name="Reset").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    script.run(POOLED)
    expect(page.locator(".outcome")).to_contain_text(
        "Reset was not run. The devices that the process uses have changed"
    )
    page.get_by_role("button", name="Reset").click()
    page.go_back()
    expect(page.locator(".device").first).to_be_visible()
    assert script.value("len(kept)") == 2**20


def test_a_report_is_one_line_until_its_details_are_opened(lab, page):
    kernel = lab.kernel(JPY_SESSION_NAME="fit.ipynb")
    kernel.run(STUCK, may_fail=True)
    open_process(page, lab.serve(), "fit.ipynb")
    page.go_back()
    expect(page.locator("td.freeable")).to_have_text("")
    page.go_forward()
    page.get_by_role("button", name="Reclaim 16 MiB").click()
    page.get_by_role("dialog").get_by_role("button", name="Reclaim").click()
    outcome = page.locator(".outcome")
    expect(outcome.get_by_text("Freed 16 MiB")).to_be_visible()
    expect(outcome.get_by_text("Still held by")).to_be_hidden()
    outcome.get_by_text("Details").click()
    expect(outcome.get_by_text("Still held by")).to_be_visible()
    assert kernel.value("len(kept)") == 2**20


def test_the_owners_add_up_to_the_total(standin, page):
    script = standin.script(POOLED + "; cuda.churn(cuda.pool(), 1)")
    script.run("cuda.call('cuMemPoolTrimTo', cuda.pool(), None)")
    open_process(page, standin.serve(), "puppet.py")
    expect(page.locator(".owners h3", has_text="pools")).to_be_visible()
    sizes = [int(text.removesuffix(" MiB")) for text in page.locator(".owners summary > b").all_inner_texts()]
    assert sum(sizes) * MIB == standin.nvml(script.pid)
    expect(page.locator(".owners .total")).to_have_text(f"{sum(sizes)} MiB in total")


def test_a_figure_from_before_the_running_cell_has_its_age(lab, page):
    kernel = lab.kernel(JPY_SESSION_NAME="fit.ipynb")
    kernel.run("import numpy")
    open_process(page, lab.serve(), "fit.ipynb")
    sentence = page.locator(".sentence")
    expect(sentence).to_have_text("Holds 0 B in CPU tensors and arrays.")
    with kernel.busy(before="data = numpy.ones(2**24);"):
        expect(sentence).to_have_text(re.compile(r"^At the last search, \d+ s ago, held 0 B"))
    expect(sentence).to_contain_text("Holds 128 MiB")


def test_holders_are_searched_again_when_a_program_that_has_freed_memory_rests(standin, page):
    take = "cuda.made('cuMemAllocFromPoolAsync', cuda.c_uint64({} * 2**20), pool, None)"
    script = standin.script(f"import raw_cuda as cuda; cuda.start(); pool = cuda.pool(); {take.format(64)}")
    script.run(f"gone = {take.format(128)}")
    searches = []
    page.on("request", lambda request: request.url.endswith("/holders") and searches.append(request))
    open_process(page, standin.serve(), "puppet.py")
    holder = page.locator(".pick").first
    expect(holder).to_contain_text("192 MiB")
    script.run("cuda.call('cuMemFreeAsync', gone, None); cuda.call('cuCtxSynchronize')")
    expect(holder).to_contain_text("64 MiB")
    expect(page.locator(".facts")).to_contain_text(re.compile(r"Idle (1[2-9]|[2-5]\d) s"))
    assert len(searches) == 2


def test_an_exited_process_shows_its_last_reading_as_past(standin, page):
    script = standin.script(POOLED)
    open_process(page, standin.serve(), "puppet.py")
    for action in ("park", "wake"):
        standin.cli(action, script.pid, "--yes")
    expect(page.locator(".outcome")).to_contain_text("The process is awake")
    expect(page.locator(".sentence")).to_contain_text("Holds 1.7 GiB")
    script.process.kill()
    expect(page.locator(".outcome")).to_have_count(0)
    expect(page.locator(".sentence")).to_have_text("The process has exited. It last held 1.7 GiB.")


def test_a_process_that_lives_on_without_its_gpu_is_not_said_to_have_exited(standin, page):
    script = standin.script(POOLED)
    open_process(page, standin.serve(), "puppet.py")
    expect(page.locator(".sentence")).to_contain_text("Holds 1.7 GiB")
    script.send("import os; os.execv('/bin/sleep', ['sleep', '100'])")
    expect(page.locator(".sentence")).to_contain_text("The process no longer holds GPU memory or has a probe. It may")
    expect(page.locator(".sentence")).to_contain_text("It last held 1.7 GiB.")
    expect(page.locator(".facts")).to_contain_text("No longer listed")
    assert script.process.poll() is None


def test_a_kill_takes_an_earlier_reassurance_away(standin, page):
    script = standin.script(POOLED)
    open_process(page, standin.serve(), "puppet.py")
    standin.cli("park", script.pid, "--yes")
    page.locator(".outcome").get_by_role("button", name="Dismiss").click()
    expect(page.get_by_text("Nothing was lost")).to_be_visible()
    in_menu(page, "Kill").click()
    page.get_by_role("dialog").get_by_role("button", name="Kill").click()
    expect(page.locator(".log li")).to_have_count(2)
    page.locator(".outcome").get_by_role("button", name="Dismiss").click()
    expect(page.locator(".sentence")).to_contain_text("The process has exited.")
    expect(page.get_by_text("Nothing was lost")).to_have_count(0)


def test_a_stopped_process_is_not_said_to_have_no_segments(standin, page):
    script, server = standin.script(POOLED), standin.serve()
    server.process_of(script.pid, lambda process: process["memory"] and process["memory"][0]["cached_bytes"])
    script.process.send_signal(signal.SIGSTOP)
    open_process(page, server, "puppet.py")
    expect(page.locator(".map h3")).to_contain_text("No map")
    expect(page.locator(".facts")).to_contain_text("Not answering")
    script.process.send_signal(signal.SIGCONT)
    expect(page.locator(".pool").first).to_be_visible()


def test_phases_leave_the_cells_and_the_outer_phase_in_sight(standin, page):
    kernel, server = standin.kernel(JPY_SESSION_NAME="fit.ipynb"), standin.serve()
    kernel.run(f"import sys; sys.path.append({str(PROGRAMS)!r}); {POOLED}; import time, vramscope")
    kernel.run("cuda.churn(cuda.pool(), 64)")
    kernel.run("""
with vramscope.phase("epoch"):
    for _ in range(6000):
        with vramscope.phase("step"): time.sleep(0.0005)""")
    assert "In [2]" in kernel.show("%vram")["text/plain"]
    open_process(page, server, "fit.ipynb")
    expect(page.locator(".mark.cell[title^='In [2]']")).to_have_count(1)
    expect(page.locator(".cells li", has_text="In [2]")).to_be_visible()
    expect(page.locator(".mark.phase[title^='step, '][title$=' times']").first).to_be_attached()
    tops = page.locator(".mark.phase").evaluate_all("all => all.map(bar => [bar.title.slice(0, 4), bar.offsetTop])")
    assert set(map(tuple, tops)) == {("epoc", 22), ("step", 40)}
    expect(page.locator(".mark.phase[title^=epoch]")).to_be_visible()


def test_gpus_share_one_span_and_a_reload_keeps_the_chosen_gpu(standin, page):
    script, server = standin.script("import raw_cuda as cuda; cuda.start(0)"), standin.serve()
    process = server.process_of(script.pid, lambda process: process["memory"])["id"]

    def longer_history(route):
        answer = route.fetch().json()
        for series in [one for one in answer["series"] if one["device"] == 0 and one["points"]]:
            series["points"].insert(0, series["points"][0] | {"time": series["points"][0]["time"] - 300})
        route.fulfill(json=answer)

    script.run(TWO_GPUS)
    until(lambda: any(one["device"] == 0 and one["points"] for one in server.get("history", process=process)["series"]))
    page.route("**/history?*", longer_history)
    open_process(page, server, "puppet.py")
    labels = lambda: page.locator(".times").evaluate_all("axes => axes.map(axis => axis.innerText)")  # noqa: E731
    minutes = lambda text: {label[:5] for label in text.split()}  # noqa: E731
    until(lambda: len(seen := labels()) == 2 and len(minutes(seen[0])) >= 4 and seen[0] == seen[1])
    page.unroute_all(behavior="wait")
    page.get_by_role("button", name="GPU 1").click()
    page.wait_for_url(re.compile("device=1"))
    page.reload()
    expect(page.locator(".sentence")).to_contain_text("on GPU 1")


def test_the_keyboard_goes_on_from_the_report_of_a_button_that_is_gone(standin, page):
    kernel = standin.kernel(JPY_SESSION_NAME="fit.ipynb")
    kernel.run(STUCK, may_fail=True)
    standin.script(POOLED)
    server = standin.serve()
    for name, button in [("puppet.py", "Empty cache 992 MiB"), ("fit.ipynb", "Reclaim 16 MiB")]:
        open_process(page, server, name)
        page.get_by_role("button", name=button).press("Enter")
        if name == "fit.ipynb":
            page.locator("dialog .primary:enabled").press("Enter")
        expect(page.locator(".outcome")).to_contain_text("Freed")
        expect(page.locator(".hero .primary")).to_have_count(0)
        expect(page.locator(".tray:has(.outcome)")).to_be_focused()


def test_memory_that_a_kernels_thread_takes_between_cells_dates_the_search(standin, page):
    kernel, signal_file = standin.kernel(JPY_SESSION_NAME="fit.ipynb"), standin.folder / "go"
    kernel.run(f"import os, sys, threading, time; sys.path.append({str(PROGRAMS)!r}); import raw_cuda as cuda")
    kernel.run(f"""
cuda.start()
def later():
    while not os.path.exists({str(signal_file)!r}): time.sleep(0.05)
    cuda.start(); cuda.churn(cuda.pool(), 64)
threading.Thread(target=later).start()""")
    open_process(page, standin.serve(), "fit.ipynb")
    holders = page.locator(".holders")
    expect(holders).to_contain_text("Nothing is in use")
    signal_file.touch()
    expect(holders).to_contain_text(re.compile(r"As of \d+ s ago.*The last search found nothing"))
    holders.get_by_role("button", name="Search again").click()
    expect(holders).to_contain_text("64 MiB")


def test_a_confirmation_is_withdrawn_when_its_process_ends(standin, page):
    script = standin.script(POOLED)
    open_process(page, standin.serve(), "puppet.py")
    page.get_by_role("button", name="Reset").click()
    expect(page.get_by_role("dialog")).to_contain_text("Would free")
    script.process.kill()
    expect(page.locator(".outcome")).to_contain_text("Reset was not run. The process ended")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_an_action_on_one_gpu_is_marked_on_that_gpus_chart_alone(standin, page):
    script = standin.script(TWO_GPUS)
    open_process(page, standin.serve(), "puppet.py")
    expect(page.locator(".sentence")).to_contain_text("on 2 GPUs")
    marks = [page.locator(".card:has(.times)").nth(index).locator(".mark.action") for index in (0, 1)]
    for count, limit in enumerate([("--device", 0), ()], 1):
        standin.cli("empty-cache", script.pid, *limit)
        expect(marks[0]).to_have_count(count)
        expect(marks[1]).to_have_count(count - 1)
