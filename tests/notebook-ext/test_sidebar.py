"""The sidebar, the status bar and the palette, in real JupyterLab and Chromium."""

import io
import sys
import sysconfig
import venv

import psutil
import pytest
from harness import until
from harness.browser import age_maps
from harness.cases import Case
from harness.jupyter import Jupyter
from harness.window import Window
from PIL import Image
from playwright.sync_api import expect

POOL = "import raw_cuda as cuda; cuda.start(); pool = cuda.pool()"


def second_environment(folder):
    """A virtual environment that has the test environment's packages, and has never heard of vramscope."""
    venv.create(folder, symlinks=True)
    site = folder / f"lib/python3.{sys.version_info.minor}/site-packages"
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


@pytest.mark.parametrize(("base", "kernel"), [("/", "python3"), ("/user/ada%40lab/", "python3"), ("/", "second")])
def test_an_interrupted_training_is_named_and_reclaimed(lab, page, base, kernel):
    jupyter = Jupyter(lab, base=base)
    jupyter.add_kernel("second", second_environment(lab.folder / "second"))
    check = "from importlib.machinery import PathFinder\nprint(torch.ones(3).sum().item(), bool(PathFinder.find_spec('vramscope')))"
    jupyter.write("fit.ipynb", ["DEVICE = 'cpu'", *Case("interrupted-training").cells, check], kernel)
    window = Window(page, jupyter)
    window.open("fit.ipynb")
    page.get_by_title("GPU Memory").click()
    window.run(0, 1, 2, 3)
    assert window.sidebar.bounding_box()["width"] <= 251
    expect(window.sidebar.locator(".pick").first).to_contain_text("last traceback")
    expect(window.sidebar.locator(".sentence")).to_contain_text("1.0 GiB can be freed")
    (process,) = jupyter.processes()
    before = psutil.Process(process["pid"]).memory_info().rss

    window.sidebar.get_by_role("button", name="Reclaim 1.0 GiB").click()
    page.get_by_role("dialog").get_by_role("button", name="Reclaim").click()
    expect(window.sidebar.locator(".outcome")).to_contain_text("Freed 1.0 GiB")
    expect(window.sidebar.locator(".pick")).to_have_count(0)
    assert before - psutil.Process(process["pid"]).memory_info().rss > 0.9 * 2**30
    assert window.sidebar.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    window.run(4)
    expect(window.cell(4).locator(".jp-OutputArea")).to_contain_text(f"3.0 {kernel == 'python3'}")

    with page.context.expect_page() as opened:
        window.sidebar.get_by_role("link", name="Dashboard").click()
    opened.value.get_by_role("row").get_by_role("link", name="fit.ipynb").click()
    opened.value.get_by_role("button", name="Reset").click()
    expect(opened.value.get_by_role("dialog")).to_contain_text("Nothing will be lost")


def test_it_follows_notebooks_cells_and_the_gpus_fill(standin, page):
    jupyter = Jupyter(standin)
    cells = [POOL, "cuda.churn(pool, 1024)", *["pass"] * 30, "cuda.churn(pool, 11264)", "cuda.churn(pool, -2048)"]
    jupyter.write("big.ipynb", cells)
    jupyter.write("small.ipynb", [POOL])
    window = Window(page, jupyter)
    window.open("small.ipynb")
    window.run(0)
    expect(window.status).to_have_text("GPU 518 MiB")
    window.open("big.ipynb")
    window.run(0, 1)
    expect(window.status).to_have_text("GPU 1.5 GiB")
    calm = window.status.evaluate("item => getComputedStyle(item).backgroundColor")
    page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 32")
    window.command("notebook:run-cell-and-select-next")
    expect(window.status).to_have_text("GPU 12.5 GiB · 81% full")
    amber = window.status.evaluate("item => getComputedStyle(item).backgroundColor")
    window.command("notebook:run-cell")
    expect(window.status).to_contain_text("94% full")
    assert len({calm, amber, window.status.evaluate("item => getComputedStyle(item).backgroundColor")}) == 3

    window.status.click()
    rows = window.sidebar.locator(".cells li")
    expect(rows.first).to_have_text("In [3]+11.0 GiB≥ 12.0 GiBcuda.churn(pool, 11264)")
    expect(window.sidebar.locator(".mark.cell[title^='In [3]: +11.0 GiB, peak']")).to_have_count(1)
    expect(window.sidebar.locator(".pool canvas")).to_be_visible()
    rows.filter(has_text="In [2]").click()
    page.wait_for_function("jupyterapp.shell.currentWidget.content.activeCellIndex === 1")
    expect(page.locator(".jp-Cell:visible", has_text="cuda.churn(pool, 1024)")).to_be_in_viewport()

    window.command("apputils:activate-command-palette")
    page.keyboard.type("GPU Memory: Empty")
    page.get_by_role("menuitem", name="GPU Memory: Empty cache").click()
    expect(window.sidebar.locator(".outcome")).to_contain_text("Freed 2.0 GiB")
    window.sidebar.get_by_role("button", name="small.ipynb 518 MiB").click()
    expect(window.sidebar.locator(".sentence")).to_contain_text("Holds 518 MiB")
    expect(window.sidebar.locator(".others li")).to_have_text("big.ipynb12.5 GiB")

    window.command("settingeditor:open", query="vramscope")
    page.get_by_role("tab", name="vramscope").click()
    page.get_by_label("Show the notebook's GPU memory in the status bar").uncheck()
    expect(window.status).to_be_hidden()


def test_it_survives_restarts_deaths_and_reloads_follows_the_theme_and_keeps_names_as_text(lab, page):
    name = "<img src=x onerror=throw(1)>"
    jupyter = Jupyter(lab)
    jupyter.write(f"{name}.ipynb", [f"import numpy; globals()[{name!r}] = numpy.ones(2**21)"])
    jupyter.write("<img src=y>.ipynb", [])
    window = Window(page, jupyter)
    window.command("vramscope:show")
    expect(window.sidebar).to_contain_text("No notebook is open")
    window.open("<img src=y>.ipynb")
    window.open(f"{name}.ipynb")
    holder = window.sidebar.locator(".pick", has_text=name)

    def fill():
        window.run(0)
        expect(holder).to_contain_text("16 MiB")
        return next(process for process in jupyter.processes() if name in process["name"])

    process = fill()
    expect(window.sidebar.locator("h1")).to_have_text(f"{name}.ipynb")
    expect(window.sidebar.locator(".others li")).to_contain_text("<img src=y>.ipynb")
    assert window.sidebar.locator("img").count() == 0

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(window.sidebar.locator(".holders")).to_contain_text("Nothing is in use")
    window.wait_for_kernel()
    psutil.Process(fill()["pid"]).kill()
    page.locator(".jp-Dialog-button").click()
    expect(window.sidebar.locator(".holders")).to_contain_text("Nothing is in use")
    window.wait_for_kernel()
    assert fill()["kernel_id"] == process["kernel_id"]

    (server,) = (child for child in psutil.Process(jupyter.process.pid).children() if child.name() == "vramscope")
    server.kill()
    window.command("docmanager:save")
    until(
        lambda: (
            "vramscope"
            in str(
                jupyter.http.get("lab/api/workspaces/default")
                .json()["data"]
                .get("layout-restorer:data", {})
                .get("right", {})
                .get("current")
            )
        )
    )
    page.reload()
    window.ready()
    expect(holder).to_contain_text("16 MiB")

    def brightness():
        return Image.open(io.BytesIO(window.sidebar.locator(".hero").screenshot())).convert("L").getpixel((3, 3))

    assert brightness() > 200
    window.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(window.sidebar.locator(".vramscope")).to_have_css("color-scheme", "dark")
    until(lambda: brightness() < 60)
    window.command("kernelmenu:shutdown")
    expect(window.sidebar).to_contain_text("No kernel is running")


def test_it_says_when_the_map_is_behind(standin, page):
    jupyter = Jupyter(standin)
    jupyter.write("big.ipynb", [POOL, "cuda.churn(pool, 1024)"])
    age_maps(page, 200)
    window = Window(page, jupyter)
    window.open("big.ipynb")
    window.run(0, 1)
    page.get_by_title("GPU Memory").click()
    expect(window.sidebar.locator(".map").get_by_text("As of 3 min ago")).to_be_visible()
    page.unroute_all(behavior="wait")
