"""What a recording carries beside the figures."""

import signal

from harness import until
from harness.peaks import start
from harness.recordings import written_records


def recorded(lab, kind):
    return [record for record in written_records(lab.folder / "run.jsonl") if record["type"] == kind]


def test_a_step_is_recorded_once_and_served_from_the_recording(lab):
    job, recorder = start(lab), lab.command("record", "run.jsonl")
    peak = lab.json("peak", job.pid, "--device", "cpu")
    until(lambda: recorded(lab, "peak"))
    seen = len(recorded(lab, "change"))
    until(lambda: len(recorded(lab, "change")) > seen + 3)
    recorder.send_signal(signal.SIGINT)
    recorder.wait()
    (record,) = recorded(lab, "peak")
    server = lab.serve("run.jsonl", "--no-browser", command="open")
    assert server.get(f"processes/{record['process']}/peak") == peak


def test_a_script_is_searched_only_after_an_action(lab):
    script, kernel = lab.script("import numpy; a, b = numpy.ones(2**21), numpy.ones(2**20)"), lab.kernel()
    kernel.run("import numpy; kept = numpy.ones(2**20)")
    lab.command("record", "run.jsonl", "--holders")
    names = lambda: [[one["name"] for one in it["holders"]["holders"]] for it in recorded(lab, "holders")]  # noqa: E731
    assert until(names) == [["kept"]]
    lab.cli("drop", script.pid, "a", "--device", "cpu", "--yes")
    until(lambda: ["b"] in names())
    assert all(found in (["kept"], ["b"]) for found in names())
