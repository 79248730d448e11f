import pytest
from harness.browser import CHROMIUM, chromium
from harness.lab import Lab
from harness.skips import SkipRules, require_package, require_program


def pytest_addoption(parser):
    parser.addoption("--real-driver", action="store_true", help="use this machine's GPU, and not the stand-in driver")
    parser.addoption("--allow-missing", action="store_true", help="skip the tests whose package or program is missing")
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail each skip that is not due to PyTorch's, ipykernel's or Linux's version",
    )


def pytest_configure(config):
    config.pluginmanager.register(SkipRules(config))


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def gpu(lab, request):
    """A lab that has a driver."""
    if not request.config.getoption("--real-driver"):
        lab.use_standin()
    return lab


@pytest.fixture
def cuda(gpu, request):
    """What the environment of a program with a CUDA build of PyTorch needs."""
    return {} if request.config.getoption("--real-driver") else gpu.use_standin_runtime()


@pytest.fixture
def standin(lab):
    lab.use_standin()
    return lab


@pytest.fixture
def no_gpu(lab):
    """A lab whose NVML cannot be loaded, even on a machine that has one."""
    (lab.folder / "libnvidia-ml.so.1").touch()
    lab.environment["LD_LIBRARY_PATH"] = str(lab.folder)
    return lab


@pytest.fixture(scope="session")
def forker(tmp_path_factory):
    """Runs code in a fresh fork of a program that has imported PyTorch, which takes seconds."""
    lab = Lab(tmp_path_factory.mktemp("forker"))
    script = lab.script("import heap_tools, torch._dynamo")
    yield lambda code, expression: script.value(f"heap_tools.in_fork({code!r}, {expression!r})")
    lab.close()


@pytest.fixture(scope="module")
def browser():
    require_package("playwright")
    require_program(CHROMIUM)
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that must raise no error, and ask nothing of another host."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 900}, device_scale_factor=2), []
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    context.close()
    assert not faults, "\n".join(faults)
