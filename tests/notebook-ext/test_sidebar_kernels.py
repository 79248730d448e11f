"""The sidebar and the palette act on the kernel and the GPUs that the user is looking at, under their present names."""

from harness import MIB, until
from harness.jupyter import Jupyter
from harness.page import TWO_GPUS
from harness.window import Window
from playwright.sync_api import expect


def test_a_console_is_followed_and_reset_spares_the_notebook(lab, page):
    jupyter = Jupyter(lab)
    jupyter.write("fit.ipynb", ["import numpy; weights = numpy.ones(2**21)", "print(len(weights))"])
    window, dialog = Window(page, jupyter), page.get_by_role("dialog")
    window.open("fit.ipynb")
    window.run(0)
    window.console("import numpy; scratch = numpy.ones(2**20)")
    window.command("vramscope:reset")
    expect(dialog.locator("h2")).to_have_text("Reset: Console 1")
    expect(dialog.locator(".losses")).to_have_text("8 MiBscratch")
    dialog.get_by_role("button", name="Reset").click()
    expect(window.sidebar.locator(".outcome")).to_contain_text("Freed 8 MiB")

    window.command("launcher:create")
    expect(window.sidebar.locator("h1")).to_have_text("Console 1")
    window.sidebar.locator(".others").get_by_role("button", name="fit.ipynb").click()
    expect(window.sidebar.locator(".pick")).to_contain_text("weights")
    expect(window.sidebar.locator(".outcome")).to_have_count(0)
    window.run(1)
    expect(window.cell(1).locator(".jp-OutputArea")).to_contain_text(str(2**21))
    window.sidebar.locator(".others").get_by_role("button", name="Console 1").click()
    expect(window.sidebar.locator(".outcome")).to_contain_text("Freed 8 MiB")
    page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    expect(window.sidebar.locator("h1")).to_have_text("fit.ipynb")


def test_commands_cover_every_gpu_unless_one_is_chosen_and_the_choice_stays_with_its_kernel(standin, page):
    jupyter = Jupyter(standin)
    for name in ("one.ipynb", "two.ipynb"):
        jupyter.write(name, [TWO_GPUS])
    window = Window(page, jupyter)
    sentence = window.sidebar.locator(".sentence")
    window.open("one.ipynb")
    window.run(0)
    window.command("vramscope:show")
    window.sidebar.get_by_role("button", name="GPU 1").click()
    window.open("two.ipynb")
    window.run(0)
    expect(sentence).to_contain_text("Holds 6.4 GiB on 2 GPUs")
    window.command("vramscope:empty-cache")
    expect(window.sidebar.locator(".outcome")).to_contain_text("Freed 5.4 GiB")
    assert window.sidebar.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    window.open("one.ipynb")
    expect(sentence).to_contain_text("Holds 5.5 GiB on GPU 1")
    window.command("vramscope:empty-cache")
    expect(window.sidebar.locator(".outcome")).to_contain_text("Freed 5.0 GiB")
    held = {one["name"]: standin.nvml(one["pid"], 0) // MIB for one in jupyter.processes()}
    assert held == {"one.ipynb": 902, "two.ipynb": 518}


def test_twins_are_told_apart_a_rename_is_followed_and_a_waiting_report_survives_a_switch(lab, page):
    jupyter = Jupyter(lab)
    wait = f"import os, time\nwhile not os.path.exists({str(lab.folder / 'go')!r}): time.sleep(.05)"
    for folder in ("exp1", "exp2"):
        (lab.folder / folder).mkdir()
        jupyter.write(f"{folder}/train.ipynb", ["import numpy; data = numpy.ones(2**21)", wait])
    window, dialog = Window(page, jupyter), page.get_by_role("dialog")
    window.open("exp1/train.ipynb")
    window.open("exp2/train.ipynb")
    window.run(0)
    window.command("vramscope:show")
    expect(window.sidebar.locator("h1")).to_have_text("exp2/train.ipynb")
    expect(window.sidebar.locator(".others span")).to_have_text("exp1/train.ipynb")

    page.evaluate("jupyterapp.shell.currentWidget.context.rename('final.ipynb')")
    expect(window.sidebar.locator("h1")).to_have_text("final.ipynb")
    until(lambda: "final.ipynb" in [one["name"] for one in jupyter.processes()])
    window.command("vramscope:kill")
    expect(dialog.locator("h2")).to_have_text("Kill: final.ipynb")
    expect(dialog.locator(".losses")).to_contain_text("final.ipynb")
    dialog.get_by_role("button", name="Cancel").click()

    page.evaluate(
        "jupyterapp.shell.currentWidget.content.activeCellIndex = 1; void jupyterapp.commands.execute('notebook:run-cell')"
    )
    expect(window.sidebar.locator(".facts")).to_have_text("Running a cell")
    window.command("vramscope:reset")
    dialog.get_by_role("button", name="Reset").click()
    expect(window.sidebar.locator(".waiting")).to_contain_text("data")
    window.open("exp1/train.ipynb")
    expect(window.sidebar.locator(".waiting")).to_have_count(0)
    (lab.folder / "go").touch()
    window.open("exp2/final.ipynb")
    expect(window.sidebar.locator(".outcome")).to_contain_text("Freed 16 MiB")
    assert jupyter.http.get("vramscope/api/v1/actions").json()["actions"][0]["name"] == "final.ipynb"


def test_a_command_that_does_not_apply_says_so_and_a_kill_is_reported_after_the_restart(standin, page):
    jupyter = Jupyter(standin)
    jupyter.write("fit.ipynb", [TWO_GPUS])
    window = Window(page, jupyter)
    outcome = window.sidebar.locator(".outcome")
    window.open("fit.ipynb")
    window.run(0)
    window.command("vramscope:wake")
    expect(outcome).to_contain_text("Wake was not run. The process is not parked.")
    window.sidebar.get_by_role("button", name="CPU").click()
    window.command("vramscope:empty-cache")
    expect(outcome).to_contain_text("The CPU is selected")
    assert jupyter.http.get("vramscope/api/v1/actions").json()["actions"] == []
    (killed,) = jupyter.processes()
    window.command("vramscope:kill")
    page.get_by_role("dialog").get_by_role("button", name="Kill").click()
    jupyter.process_of(killed["kernel_id"], lambda process: process["pid"] != killed["pid"])
    expect(outcome).to_contain_text("Freed 6.4 GiB")


def test_a_kernel_of_two_notebooks_is_named_after_both(lab):
    jupyter = Jupyter(lab)
    kernel = jupyter.start_kernel()
    session = {"path": "other.ipynb", "name": "other.ipynb", "type": "notebook", "kernel": {"id": kernel}}
    assert jupyter.http.post("api/sessions", json=session).is_success
    assert jupyter.process_of(kernel, lambda one: "other" in one["name"])["name"] == "python3.ipynb and other.ipynb"


def test_rescue_settings_are_changed_and_the_chosen_gpu_outlasts_a_reload(standin, page):
    jupyter = Jupyter(standin)
    jupyter.write("fit.ipynb", [TWO_GPUS])
    window = Window(page, jupyter)
    window.open("fit.ipynb")
    window.run(0)
    window.command("vramscope:show")
    card = window.sidebar.locator(".rescue")
    card.locator("summary").click()
    card.get_by_label("Up to").select_option("park")
    card.get_by_label("Wait").fill("soon")
    card.get_by_role("button", name="Save").click()
    expect(card.locator(".warning")).to_contain_text('Wait cannot be "soon"')
    card.get_by_label("Wait").fill("15 min")
    card.get_by_role("button", name="Save").click()
    expect(card.get_by_role("status")).to_have_text("Saved")
    settings = standin.json("rescue", jupyter.processes()[0]["pid"])
    assert [settings[name] for name in ("rescue", "wait_seconds", "spill_bytes")] == ["park", 900, 0]
    assert window.sidebar.evaluate("panel => panel.scrollWidth <= panel.clientWidth")

    window.sidebar.get_by_role("button", name="GPU 1").click()
    expect(window.sidebar.locator(".sentence")).to_contain_text("on GPU 1")
    window.command("docmanager:save")
    page.reload()
    window.ready()
    window.open("fit.ipynb")
    window.command("vramscope:show")
    expect(window.sidebar.locator(".sentence")).to_contain_text("on GPU 1")
    expect(card).to_contain_text("wait 15 min")


def test_a_command_says_why_it_cannot_run_in_a_kernel_with_no_probe(standin, page):
    jupyter = Jupyter(standin, "--Vramscope.auto_probe=False")
    jupyter.write("fit.ipynb", [TWO_GPUS])
    window = Window(page, jupyter)
    window.open("fit.ipynb")
    window.command("vramscope:reclaim")
    expect(window.sidebar.get_by_role("alert")).to_contain_text("Reclaim was not run. The kernel has no probe")
    window.run(0)
    expect(window.sidebar.locator(".offer")).to_be_visible()
    window.command("vramscope:empty-cache")
    expect(window.sidebar.locator(".outcome")).to_contain_text("Empty cache was not run. The process has no probe")
