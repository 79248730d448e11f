"""ipykernel 7 can run cells on other threads than the main one."""

import ipykernel
import pytest
from harness import MIB, until
from harness.skips import needs_version

pytestmark = needs_version(ipykernel.version_info >= (7,), "this ipykernel has no subshells")
CPU = ("--device", "cpu")


class Subshell:
    def __init__(self, kernel):
        self.kernel, self.client = kernel, kernel.client
        self.client.control_channel.send(self.client.session.msg("create_subshell_request", {}))
        self.id = self.client.get_control_msg(timeout=60)["content"]["subshell_id"]

    def send(self, code):
        message = self.client.session.msg("execute_request", {"code": code, "silent": False})
        message["header"]["subshell_id"] = self.id
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def run(self, code):
        return self.kernel.reply(self.send(code))


@pytest.fixture
def kernel(lab):
    kernel = lab.kernel()
    kernel.run("import numpy, os, threading, time\ndef big(): return numpy.ones(2**20)")
    return kernel


def test_an_action_waits_for_a_subshells_cell_and_then_runs_on_the_main_thread(lab, kernel):
    kernel.run("class Noted(list):\n    def __del__(self): global where; where = threading.current_thread().name")
    kernel.run("data, kept = Noted([big()]), big()")
    request = Subshell(kernel).send("while not os.path.exists('stop'): time.sleep(0.01)\ntotal = data[0].sum()")
    until(lambda: lab.listed(kernel.pid)["cell_running"])
    kernel.run("other = 1")
    drop = lab.command("--json", "drop", kernel.pid, "data", *CPU, "--yes")
    until(lambda: lab.listed(kernel.pid)["waiting"])
    (lab.folder / "stop").touch()
    assert kernel.reply(request)["status"] == "ok"
    assert drop.wait() == 0
    assert kernel.value("[int(total), where, len(kept), 'data' in globals()]") == [2**20, "MainThread", 2**20, False]
    assert lab.listed(kernel.pid)["cell_running"] is False


def test_a_subshells_cell_waits_for_an_action_that_has_begun(lab, kernel):
    kernel.run("""
order = []
class Slow(list):
    def __del__(self):
        open("begun", "w").close()
        while not os.path.exists("go"): time.sleep(0.01)
        order.append("action")
data = Slow([big()])
get_ipython().events.callbacks["pre_run_cell"].insert(0, lambda *_: os.path.exists("begun") and threading.Timer(1, open, ["go", "w"]).start())
""")
    subshell = Subshell(kernel)
    drop = lab.command("drop", kernel.pid, "data", *CPU, "--yes")
    until((lab.folder / "begun").exists)
    assert subshell.run("order.append('cell')")["status"] == "ok"
    assert (drop.wait(), kernel.value("order")) == (0, ["action", "cell"])


def test_a_subshells_error_and_output_are_named_and_reclaimed(lab, kernel):
    subshell = Subshell(kernel)
    subshell.run("big()")
    assert subshell.run("(lambda held: 1 / 0)(big())")["status"] == "error"
    assert {holder["kind"] for holder in lab.holders(kernel.pid)[:2]} == {"output", "traceback"}
    assert lab.json("reclaim", kernel.pid, *CPU, "--yes")["freed_bytes"] == 16 * MIB
    assert subshell.run("assert big().sum() == 2**20")["status"] == "ok"


def test_the_magic_in_a_subshell_says_what_it_cannot_do_there(lab, kernel):
    kernel.run("data = big()")
    cell = "from IPython.utils.capture import capture_output\nwith capture_output() as said:\n    %vram drop data --yes"
    Subshell(kernel).run(cell)
    assert "main thread" in kernel.value("said.stdout + said.stderr + str([one.data for one in said.outputs])")
    assert kernel.value("len(data)") == 2**20
