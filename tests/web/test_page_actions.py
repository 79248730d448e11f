"""An action in the page: what it covers, how its wait shows, and that its report outlasts the view that asked."""

import re

import pytest
from harness import MIB, until
from harness.page import POOLED, TWO_GPUS, in_menu, open_process
from playwright.sync_api import expect

ARRAYS = "import numpy; first = numpy.ones(2**21); second = numpy.ones(2**20)"


def agree(page, button, action):
    """A holder's deleting buttons are in its row, once that is open."""
    if not page.get_by_role("button", name=button, exact=True).count():
        page.locator(".pick", has=page.get_by_text(button.partition(" ")[2], exact=True)).click()
    page.get_by_role("button", name=button, exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=action).click()


def opened_kernel(lab, page, code=ARRAYS, **options):
    kernel, server = lab.kernel(JPY_SESSION_NAME="fit.ipynb"), lab.serve(**options)
    kernel.run(code)
    open_process(page, server, "fit.ipynb")
    expect(page.locator(".pick").first).to_be_visible()
    return kernel, server


def test_a_report_outlasts_a_reload_the_process_and_the_server(lab, page):
    kernel, server = opened_kernel(lab, page)
    with kernel.busy():
        agree(page, "Drop first", "Drop")
        expect(page.locator(".waiting")).to_be_visible()
        page.reload()
        expect(page.locator(".waiting")).to_contain_text(re.compile("You will lose:.*first"))
    expect(page.locator(".outcome")).to_contain_text("Freed 16 MiB")
    page.reload()
    page.locator(".outcome").get_by_role("button", name="Dismiss").click()
    page.reload()
    expect(page.locator(".log li")).to_have_count(1)
    expect(page.locator(".outcome")).to_have_count(0)

    kernel.run("%vram drop second")
    expect(page.locator(".log li")).to_have_count(2)
    page.locator(".log li button").first.click()
    expect(page.locator(".report")).to_contain_text("Freed 8 MiB")
    kernel.process.kill()
    server.process.kill()
    page.goto(f"{lab.serve().link}&source=live")
    for button in (page.locator(".log li button").nth(at) for at in (0, 1)):
        button.click()
    expect(page.locator(".report")).to_contain_text(["Lost8 MiBsecond", "Lost16 MiBfirst"])


def test_a_report_is_shown_even_where_no_log_can_be_written(lab, page):
    (lab.folder / "taken").touch()
    kernel, _ = opened_kernel(lab, page, VRAMSCOPE_DATA_DIR=str(lab.folder / "taken/data"))
    with kernel.busy():
        agree(page, "Drop first", "Drop")
        expect(page.locator(".waiting")).to_be_visible()
    expect(page.locator(".outcome")).to_contain_text("Freed 16 MiB")


def test_the_look_token_sees_that_an_action_waits_and_no_variables_name(lab, page):
    kernel, server = opened_kernel(lab, page, VRAMSCOPE_LOOK_TOKEN="look")
    viewer = page.context.new_page()
    viewer.goto(f"{page.url}&token=look")
    with kernel.busy():
        agree(page, "Drop second", "Drop")
        expect(viewer.locator(".waiting")).to_have_text("Drop waits for the running cell to finish.Cancel")
    expect(viewer.locator(".outcome")).to_contain_text("Drop: freed 8 MiB")
    assert "second" not in server.http.get("actions", headers={"Authorization": "Bearer look"}).text


def test_waiting_drops_are_named_marked_and_in_sight_in_a_scrolled_list(lab, page):
    many = "import numpy, types; globals().update({f'a{n}': numpy.ones(2**18 * (40 - n)) for n in range(30)})"
    box = "box = types.SimpleNamespace(x=numpy.ones(2**24), y=numpy.ones(2**23 * 3 // 2))"
    kernel, _ = opened_kernel(lab, page, f"{many}; {box}")
    page.set_viewport_size({"width": 900, "height": 600})
    page.locator(".holders").get_by_role("button", name="Show more").click()
    page.locator(".pick", has_text="box").click()
    with kernel.busy():
        for name in ("box.y", "a28", "a29"):
            agree(page, f"Drop {name}", "Drop")
        expect(page.locator(".waiting b")).to_have_text([re.compile("^box.y"), "a28", "a29"])
        expect(page.locator("li.pending .pick code")).to_contain_text(["box", "a28", "a29"])
        expect(page.get_by_role("button", name="Drop a29", exact=True)).to_be_disabled()
        assert page.evaluate("scrollY") > 600
        cancel = page.locator(".waiting", has_text="a28").get_by_role("button", name="Cancel")
        expect(cancel).to_be_in_viewport(ratio=1)
        cancel.click()
        expect(page.locator("li.pending")).to_have_count(2)
    expect(page.locator(".outcome.done")).to_have_count(2)
    expect(page.locator(".outcome .verdict").first).to_be_in_viewport()
    assert kernel.value("['a28' in globals(), 'a29' in globals(), box.y, len(box.x)]") == [True, False, None, 2**24]


@pytest.mark.parametrize("delay", [0, 150])
def test_a_double_click_acts_once(standin, page, delay):
    script, server = standin.script(POOLED), standin.serve()
    open_process(page, server, "puppet.py")
    page.get_by_role("button", name="Empty cache 992 MiB").dblclick(delay=delay)
    expect(page.locator(".outcome")).to_contain_text("Freed 992 MiB")
    standin.cli("park", script.pid, "--yes")
    page.get_by_role("button", name="Wake").dblclick(delay=delay)
    expect(page.locator(".outcome")).to_contain_text("The process is awake")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert [one["action"] for one in server.get("actions")["actions"]] == ["wake", "park", "empty_cache"]


def test_a_kill_beside_a_waiting_action_is_shown_as_done_and_the_kernel_as_gone(lab, page):
    kernel, server = opened_kernel(lab, page)
    kernel.client.execute("import time; time.sleep(300)")
    server.process_of(kernel.pid, lambda process: process["cell_running"])
    agree(page, "Drop first", "Drop")
    expect(page.locator(".waiting")).to_be_visible()
    in_menu(page, "Kill the process").click()
    page.get_by_role("dialog").get_by_role("button", name="Kill").click()
    until(lambda: all(one["ended"] for one in server.get("actions")["actions"]) and kernel.process.poll() is not None)
    expect(page.locator(".log")).to_contain_text("failed")
    expect(page.locator(".tray .outcome")).to_have_text([re.compile("End the process")])
    expect(page.locator(".waiting")).to_have_count(0)
    page.locator(".brand").click()
    expect(page.locator(".past", has_text="Gone").get_by_role("link")).to_have_text("fit.ipynb")


def test_a_process_that_history_gets_late_is_still_listed_as_gone(standin, page):
    script, server = standin.script(POOLED), standin.serve()
    server.process_of(script.pid, lambda process: process["memory"])
    script.process.kill()
    until(lambda: server.get("history/processes")["processes"])
    page.route("**/history/processes", lambda route: route.fulfill(json={"processes": []}), times=2)
    page.goto(server.link)
    expect(page.locator(".past", has_text="Gone").get_by_role("link")).to_have_text("puppet.py")


def test_the_kill_button_counts_the_descendants_that_its_question_does(standin, page):
    child = "import raw_cuda as cuda, sys; cuda.start(); cuda.allocate(1024); print(flush=True); sys.stdin.read()"
    start = f"""
import os, subprocess, sys
command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", {child!r}]
child = subprocess.Popen(command, cwd=os.path.dirname(cuda.__file__), stdin=-1, stdout=-1); child.stdout.readline()"""
    standin.script(POOLED + start, probe=False)
    open_process(page, standin.serve(), "puppet.py")
    in_menu(page, "Kill 3.2 GiB").click()
    expect(page.get_by_role("dialog")).to_contain_text("Would free 3.2 GiB")


def test_the_view_covers_every_gpu_until_one_is_chosen(standin, page):
    script = standin.script(TWO_GPUS)
    open_process(page, standin.serve(), "puppet.py")
    sentence = page.locator(".sentence")
    expect(sentence).to_have_text("Holds 6.4 GiB on 2 GPUs, of which 5.4 GiB can be freed without losing a variable.")
    expect(page.locator(".timeline")).to_have_count(2)
    page.get_by_role("button", name="GPU 0").click()
    expect(sentence).to_contain_text("Holds 902 MiB on GPU 0,")
    in_menu(page, "Reclaim").click()
    expect(page.get_by_role("dialog").locator("h2")).to_have_text("Reclaim: puppet.py on GPU 0")
    page.get_by_role("dialog").get_by_role("button", name="Reclaim").click()
    page.get_by_role("button", name="All GPUs").click()
    expect(page.locator(".outcome")).to_contain_text(re.compile("Freed 384 MiB.*Only on GPU 0"))
    assert [standin.nvml(script.pid, device) for device in (0, 1)] == [518 * MIB, 5638 * MIB]


def test_the_park_question_names_no_loss_and_advice_names_the_button(standin, page):
    standin.script(POOLED)
    open_process(page, standin.serve(), "puppet.py")
    in_menu(page, "Park").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("The process wakes at its next CUDA call")
    assert not re.search("lose|`|vramscope", dialog.inner_text())


def test_notebooks_of_one_name_are_told_apart_by_their_folders(lab, page):
    for path in ("/home/ada/exp1/train.ipynb", "/home/ada/exp2/train.ipynb", "/home/ada/exp2/eval.ipynb"):
        lab.kernel(JPY_SESSION_NAME=path)
    page.goto(f"{lab.serve().link}&sort=name")
    expect(page.locator("td.name a")).to_have_text(["eval.ipynb", "exp1/train.ipynb", "exp2/train.ipynb"])
    assert "exp2/train.ipynb" in lab.cli("ps")
