"""The command line: what it says without a driver, of a wrong PID or another user's, and recordings."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from harness import MIB, until
from harness.lab import ROOT
from harness.parts import records
from harness.recordings import DEMO

NOBODY = 65534


def test_without_a_driver_it_says_so_and_invents_nothing(no_gpu):
    output, errors = no_gpu.command("ps", "--json").communicate()
    assert (json.loads(output), "Install the driver" in errors) == ({"processes": []}, True)
    assert [check["works"] for check in no_gpu.json("doctor")["checks"]] == [True, True, False]
    server = no_gpu.serve()
    assert "replays a recording" in server.process.stdout.readline()
    assert server.get("devices")["devices"] == []


@pytest.mark.parametrize("command", ["attach", "holders", "reset", "kill"])
def test_a_dead_or_misspelt_pid(lab, command):
    child = lab.start(["true"])
    child.wait()
    assert "`vramscope ps` lists" in lab.fails(command, child.pid)
    assert "`vramscope ps` lists" in lab.fails(command, "train.py")


def test_a_process_with_no_probe_is_told_how_to_get_one(lab):
    kernel, script = lab.kernel(attach=False), lab.script(probe=False)
    assert f"vramscope attach {kernel.pid}" in lab.fails("holders", kernel.pid)
    assert f"vramscope attach {script.pid}`, or start it with `vramscope run" in lab.fails("holders", script.pid)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be a second user")
def test_another_users_process_is_refused(lab):
    script = lab.script()
    lab.sockets.chmod(0o755)
    binary = shutil.copy(shutil.which("vramscope", path=lab.environment["PATH"]), lab.sockets)
    for command in (["holders"], ["attach"], ["kill", "--yes"]):
        done = subprocess.run([binary, *command, str(script.pid)], user=NOBODY, cwd="/", capture_output=True, text=True)
        assert (done.returncode, "belongs to root" in done.stderr) == (1, True)
    assert script.process.poll() is None


def test_names_cannot_drive_the_terminal(lab):
    kernel = lab.kernel(JPY_SESSION_NAME="\x1b[2J.ipynb")
    kernel.run("import numpy; globals()['\\x1b]0;x\\x07'] = {'\\n\\udc80': numpy.ones(2**20)}")
    output = (
        lab.cli("ps")
        + lab.cli("holders", kernel.pid, "--device", "cpu")
        + lab.cli("reset", kernel.pid, "--device", "cpu", "-y")
    )
    assert "\x1b" not in output
    assert output.count("\\u{1b}") >= 3


def replayed(lab, path):
    server = lab.serve(path, "--no-browser", command="open")
    with server.stream() as stream:
        feed = records(stream)
        return list(iter(lambda: next(feed), {"type": "end"})), server


@pytest.mark.parametrize(("name", "ending"), [("run.jsonl", signal.SIGINT), ("run.GZ", signal.SIGKILL)])
def test_what_was_recorded_opens_even_if_the_recorder_was_killed(standin, name, ending):
    script = standin.script("import raw_cuda as cuda; cuda.start()")
    recorder = standin.command("record", name, "--label", "A <b>run</b>")
    recorder.stderr.readline()
    script.run("cuda.allocate(64)")
    unpack = f"gzip -cdf < {name} 2>/dev/null"
    until(
        lambda: (
            '"state":"unclaimed"'
            in subprocess.run(unpack, shell=True, cwd=standin.folder, capture_output=True, text=True).stdout
        )
    )
    recorder.send_signal(ending)
    recorder.wait()
    assert "exists already" in standin.fails("record", name)

    played, server = replayed(standin, name)
    assert played[0]["recording"] == "A <b>run</b>"
    process = server.process_of(script.pid)
    assert process["memory"][0]["unclaimed_bytes"] == 64 * MIB
    assert server.get(f"processes/{process['id']}/map")["devices"][0]["segments"][0]["size_bytes"] == 64 * MIB
    assert server.act(script.pid, "kill").status_code == 403


def test_a_recording_opens_however_it_was_saved(lab):
    text = gzip.decompress(DEMO.read_bytes())
    expected = replayed(lab, DEMO)[0]
    assert len(expected) == text.count(b"\n")
    indented = "\n".join(json.dumps(json.loads(line), indent=2) for line in text.splitlines()).encode()
    for variant in (text, text.replace(b"\n", b"\r\n\r\n"), text.rstrip(), indented, text + b'{"type": "cha'):
        (lab.folder / "saved.txt").write_bytes(variant)
        assert replayed(lab, "saved.txt")[0] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\x80\x04pickle", "is damaged"),
        (b"[" * 100000, "is not a recording"),
        (b'{"type": "hello", "format_version": 99}', "Upgrade"),
        (b'{"type": "hello", "format_version": 1}\n', "before its first sample"),
        (b'{"type": "hello", "format_version": 1}\nrubbish\n', "line 2"),
        (None, "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_recording_is_refused(lab, content, cause):
    if content is not None:
        (lab.folder / "file").write_bytes(content)
    assert cause in lab.fails("open", "file")


def test_every_command_has_examples_that_parse_and_is_completed_and_documented(lab):
    names = set(
        re.findall(r"^  ([a-z-]+)  ", lab.cli("--help").partition("Commands:")[2].partition("Options:")[0], re.M)
    ) - {"help"}
    completions, manual = lab.cli("completions", "bash"), (ROOT / "docs/running.md").read_text()
    assert len(names) > 20
    for name in names:
        examples = lab.cli(name, "--help", COLUMNS="200").partition("Examples:")[2].strip().splitlines()
        assert examples
        for example in examples:
            words = re.split(r" (?:&&|<|>|--) ", example)[0].split()[1:]
            assert "Usage" in lab.cli(*words, "--help")
        assert f"`{name}" in manual
    for before, typed, offered in [("cleanup", "--up", "--up-to"), ("--up-to", "re", "reclaim reset")]:
        words = ["vramscope", *dict.fromkeys(["cleanup", before]), typed]
        ask = f"COMP_WORDS=({' '.join(words)}); COMP_CWORD={len(words) - 1}; _vramscope vramscope {typed} {before}"
        shell = lab.start(["bash", "-c", f'{completions}{ask}; echo "${{COMPREPLY[@]}}"'], stdout=subprocess.PIPE)
        assert shell.communicate()[0] == f"{offered}\n"
