"""`vramscope top`, in a terminal of 80 by 24."""

import re
import signal
import subprocess

import pytest
from harness import MIB, until
from harness.peaks import start
from harness.rescues import job, neighbour
from harness.skips import require_program
from harness.terminal import Terminal

POOLED = "import raw_cuda as cuda; cuda.start(); cuda.allocate(200); cuda.churn(cuda.pool(), 32, -992)"
ARRAYS = "import numpy, types; box = types.SimpleNamespace(x=numpy.ones(2**21), y=numpy.ones(2**20)); kept = [1]"


def top(lab, *arguments, **options):
    return Terminal(lab, "vramscope", "top", "--interval", "200ms", *arguments, **options)


def test_it_lists_sorts_filters_and_frees_what_it_said(standin):
    large, small = standin.script(POOLED), standin.script("import raw_cuda as cuda; cuda.start()", probe=False)
    view = top(standin)
    view.wait("992 MiB", "no probe", "Utilisation")
    order = lambda: [int(pid) for pid in re.findall(r"^ *(\d+) root", view.text(), re.M)]  # noqa: E731
    assert order() == [large.pid, small.pid]
    view.click("MEMORY")
    until(lambda: order() == [small.pid, large.pid])
    view.press(f"/{large.pid}\r", "Filter", gone="no probe")
    view.press("\r", "992 MiB can be freed")
    view.click("Owners", "kernel stacks")
    view.press("\t", "each segment")
    view.press("e", "Freed 992 MiB by NVML's count")
    assert standin.nvml(large.pid) == 750 * MIB
    view.press(" a", "Reclaim", "Park", "Kill")
    assert "…" not in "".join(re.findall("│.*│", view.text()))
    view.press("n?", "Filter by PID")


def test_an_open_map_is_dated_while_the_program_works_and_follows_once_it_rests(standin):
    script, stop = standin.script(POOLED), standin.folder / "stop"
    view = top(standin)
    view.wait("992 MiB")
    view.press("\r", "992 MiB can be freed")
    view.click("Map", "each segment")
    script.send(f"import os; cuda.allocate(334)\nwhile not os.path.exists({str(stop)!r}): pass")
    view.wait("As of")
    stop.touch()
    view.wait("334 MiB", gone="As of")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_step_that_a_command_records_is_shown(lab, is_remote):
    job = start(lab)
    view = top(lab, *([lab.serve().link] if is_remote else []))
    view.wait("small_model.py")
    view.press("\r", "Holders")
    view.click("Peak", "Press p to record")
    lab.cli("peak", job.pid)
    view.wait("peaks at")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_drop_asks_first_and_takes_only_the_selected_part(standin, is_remote):
    script = standin.script(ARRAYS, probe=False)
    standin.cli("attach", script.pid)
    view = top(standin, *([standin.serve().link] if is_remote else []))
    view.wait("puppet.py")
    view.press("\r", "box", ".x")
    view.press("a", "Drop         box")
    view.press("n", gone="Drop         box")
    view.press("jd", "You would lose", "box.x")
    view.press("\rn", gone="You would lose")
    assert script.value("hasattr(box, 'x')")
    view.press("d", "You would lose")
    view.press("y", "Freed 16 MiB")
    assert script.value("[getattr(box, 'x', None), box.y.sum(), kept]") == [None, 2**20, [1]]


def test_attach_a_signal_and_kill_each_ask(standin):
    # Under nohup, it would inherit that the signal is ignored.
    first = standin.script(f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); {POOLED}", probe=False)
    view = top(standin)
    view.wait("no probe")
    view.press("A", "Attach to puppet.py")
    view.press("y", "has a probe now")
    view.press(" ", "992 MiB", gone="no probe")
    view.press("K", "You would lose")
    view.press("ns", "SIGINT")
    view.click("SIGHUP", "Send SIGHUP to puppet.py")
    assert first.process.poll() is None
    view.press("y", "was sent")
    assert first.process.wait() == -signal.SIGHUP


@pytest.mark.parametrize("ending", ["q", "\x03", signal.SIGTERM, signal.SIGHUP])
def test_with_no_gpu_it_plays_the_recording_and_any_exit_leaves_the_terminal_whole(no_gpu, ending):
    view = top(no_gpu, NO_COLOR="1")
    view.press("", "this is a recording")
    view.press(".", "finetune.ipynb", "Holders")
    view.press("\x1b", "COMMAND")
    # The recording plays on, and another process becomes the first.
    view.press("/finetune\r", "Filter")
    view.press("r", "actions are not available")
    # crossterm holds back a key that comes together with a resize, until the next key. So each is drawn first.
    for columns, rows in [(3, 2), (20, 5), (200, 60)]:
        view.resize(columns, rows)
        until(lambda rows=rows: len(view.text().split("\n")) == rows)
    view.press(" \r", "Holders")
    assert not view.is_whole()
    view.press(ending) if isinstance(ending, str) else view.process.send_signal(ending)
    assert view.process.wait(30) == 0
    until(view.is_whole)
    assert not re.search(rb"[34]8;[25];", view.output)


def test_the_screen_follows_the_recordings_story(no_gpu):
    view = Terminal(no_gpu, "vramscope", "top")
    view.press(" ", "paused", "Total only", "COMMAND")
    view.press(".", "del model", "last traceback", "r reclaim 15.", "e empty cache", "R reset (deletes)")
    view.press("..", "serve.py", "Swapped 3.", "As of", gone="S swap")
    view.press(".", "Peak", "the step peaks at", "more lines")
    view.press("\x1b[F", "The largest tensors", gone="more lines")
    view.press("a", "Safe for your data", "Deleting")
    assert re.search("Safe for your data.*Reclaim.*Moving.*Compact.*Park.*Deleting.*Reset.*Kill", view.text(), re.S)


def test_a_name_with_escapes_stays_text_and_a_lost_server_is_told(standin):
    standin.kernel(JPY_SESSION_NAME="a\x1b]0;taken\x07.ipynb")
    server = standin.serve()
    view = top(standin, server.link, server.link.replace("token=", "token=x"), columns=130)
    view.wait("a\\u{1b}]0;taken")
    view.press("]", "rejected this link")
    server.process.kill()
    view.press("[", "does not answer")
    assert view.screen.title == ""
    assert "needs a terminal" in standin.fails("top")


def test_it_works_in_tmux(standin):
    require_program("tmux")
    standin.script(POOLED)

    def tmux(*words):
        return standin.start(["tmux", "-S", standin.sockets / "t", *words], stdout=subprocess.PIPE).communicate()[0]

    standin.stops.append(lambda: tmux("kill-server"))
    tmux("new", "-d", "-x80", "-y24", "vramscope top")
    until(lambda: "992 MiB" in tmux("capture-pane", "-p"))
    tmux("send-keys", "Enter")
    until(lambda: "can be freed" in tmux("capture-pane", "-p"))


def test_a_waiting_call_is_marked_in_the_list_and_explained(standin):
    other, script = neighbour(standin, 12000, probe=False), job(standin, VRAMSCOPE_WAIT="5min")
    script.send("_result = take(8192)")
    view = top(standin)
    view.wait("waiting puppet")
    view.press("j", "A request for 8.0 GiB has been waiting")
    view.press("\r", "Holds", "A request for 8.0 GiB has been waiting")
    other.process.kill()
    view.wait(gone="waiting")
    assert script.receive() == 0
    view.click("Findings", "Rescued", f"vramscope rescue {script.pid}")
    assert re.search("--wait +5 min", view.text())


def test_an_open_process_follows_what_others_do_to_it(standin):
    script = standin.script(POOLED)
    view = top(standin)
    view.wait("992 MiB")
    view.press("\r", "no Python object")
    standin.cli("park", script.pid, "--yes")
    view.wait("Parked, with", "W wake", gone="no Python object")
    view.press("W", "The process is awake")
    view.press("\x1b", "no Python object")
    script.process.send_signal(signal.SIGSTOP)
    view.wait("does not answer")
    script.process.kill()
    view.wait("has exited", gone="a more")


def test_holders_are_searched_again_after_an_action_from_elsewhere(no_gpu):
    script = no_gpu.script(ARRAYS)
    view = top(no_gpu)
    view.wait("puppet.py")
    assert "0 B" not in view.text()
    view.press("\r", "Holds 24 MiB", "box")
    no_gpu.cli("drop", script.pid, "box.x", "--device", "cpu", "--yes")
    view.wait("8 MiB in CPU", gone="16 MiB")


def test_a_confirmation_is_withdrawn_when_its_process_ends(standin):
    script, view = standin.script(POOLED), top(standin)
    view.wait("992 MiB")
    view.press("K", "go ahead")
    script.process.kill()
    view.wait("Nothing was run", gone="go ahead")
