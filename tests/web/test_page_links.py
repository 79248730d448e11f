"""A link shows what it names or says what is missing, and every file that is dropped is accounted for."""

import gzip
import json
import re

import pytest
from harness import MIB, until
from harness.browser import drop_files
from harness.page import POOLED, open_process
from harness.recordings import last_ledgers
from harness.snapshots import loaded, path, unpacked
from playwright.sync_api import expect

TOKEN = {"VRAMSCOPE_TOKEN": "kept"}
LOG = "step 7\r\nOutOfMemoryError: CUDA out of memory. Tried to allocate 900.00 GiB\r\n"


def restart(lab, server, *arguments, **options):
    server.process.kill()
    server.process.wait()
    return lab.serve(*arguments, port=server.port, **TOKEN, **options)


def test_after_a_restart_a_link_asks_for_its_own_file_and_shows_no_other(standin, page):
    server = standin.serve(**TOKEN)
    page.goto(server.link)
    drop_files(page, {"a.pickle": unpacked("graphs-streams")})
    page.get_by_label("Event", exact=True).fill("4")
    page.wait_for_url("**event=4")
    link, sentence = page.url, page.locator(".sentence").inner_text()
    restart(standin, server)
    expect(page.locator(".empty h3")).to_have_text("a.pickle is not open")
    drop_files(page, {"b.pickle": unpacked("fragmented-oom")})
    expect(page.locator(".finding")).to_contain_text("fragmentation")
    page.goto(link)
    expect(page.locator(".empty h3")).to_have_text("a.pickle is not open")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose the file").click()
    chooser.value.set_files(path("graphs-streams"))
    expect(page.locator(".sentence")).to_have_text(sentence, use_inner_text=True)
    expect(page.locator(".scrubber")).to_contain_text("Event 4 of")


def test_a_numbered_link_still_works_and_open_gives_one_that_outlasts_it(lab, page):
    server = lab.serve(
        path("resnet-leak"), "--against", path("graphs-streams"), "--no-browser", command="open", **TOKEN
    )
    page.goto(f"{server.link}&snapshot=1")
    expect(page.locator(".changes")).to_contain_text("Compared with graphs-streams")
    page.get_by_role("button", name="End comparison").click()
    expect(page.locator(".changes")).to_have_count(0)
    page.reload()
    expect(page.locator("h1")).to_contain_text("resnet-leak")
    expect(page.locator(".changes")).to_have_count(0)
    assert server.get("snapshots/2/moment") == server.get(
        f"snapshots/{server.get('snapshots')['snapshots'][0]['checksum']}/moment"
    )
    restart(lab, server, path("fragmented-oom"), "--no-browser", command="open")
    page.reload()
    expect(page.locator(".empty h3")).to_have_text(f"{path('resnet-leak').name} is not open")
    page.locator(".files").get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text("fragmented-oom")


def test_a_request_that_fails_leaves_no_figures_under_the_new_heading(lab, page):
    server = lab.serve(path("fragmented-oom"), "--no-browser", command="open", **TOKEN)
    page.goto(server.link)
    page.get_by_role("button", name="Peak").click()
    expect(page.locator(".lines")).to_contain_text("at the peak")
    held = []
    page.route("**/moment*", lambda route: held.append(route))
    with page.expect_request("**/moment*"):
        page.get_by_role("button", name="End").click()
    expect(page.locator(".lines h2")).to_contain_text("at the peak")
    server.process.kill()
    page.unroute_all()
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator(".lines")).to_be_hidden()
    expect(page.locator(".legend dd")).to_have_text(["unknown"] * 3)
    restart(lab, server, path("fragmented-oom"), "--no-browser", command="open")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".scrubber")).to_contain_text("Event 0 of")


def test_a_snapshot_that_was_closed_for_others_is_asked_for_by_name(standin, page):
    server, content = standin.serve(), unpacked("graphs-streams")
    page.goto(server.link)
    drop_files(page, {"first": unpacked("fragmented-oom")})
    expect(page.locator(".lines")).to_be_visible()
    ids = [server.http.post(f"snapshots?name={name}", content=content).json()["id"] for name in "aabcd"]
    assert ids == [2, 2, 3, 4, 5]
    page.get_by_role("button", name="Start").click()
    expect(page.locator(".empty h3")).to_have_text("first is not open")


def test_the_snapshot_that_is_looked_at_stays_open_and_a_copy_opens_under_its_own_name(standin, page):
    server = standin.serve()
    for at in range(4):
        server.http.post(f"snapshots?name=file{at}", content=unpacked("graphs-streams") + bytes(at))
    page.goto(f"{server.link}&snapshot=1")
    expect(page.locator(".scrubber")).to_contain_text("Event")
    drop_files(page, {"copy": unpacked("graphs-streams")})
    expect(page.locator("h1")).to_have_text("copy")
    expect(page.locator(".files a")).to_have_text(["file3", "file2", "file0"])


def test_each_dropped_file_is_opened_explained_or_refused(standin, page):
    page.goto(standin.serve().link)
    names = ["graphs-streams", "fragmented-oom", "libtorch-leak"]
    files = {name: path(name).read_bytes() for name in names}
    drop_files(page, {"notes.txt": b"buy milk", **files, "job.log.gz": gzip.compress(LOG.encode())})
    expect(page.locator("h1")).to_have_text("libtorch-leak")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not a recording")
    expect(page.locator(".finding", has_text="From job.log.gz")).to_contain_text("the request is too large")
    expect(page.locator(".files a")).to_have_text(["fragmented-oom", "graphs-streams"])
    page.get_by_role("button", name="Compare with graphs-streams").click()
    expect(page.locator(".changes", has_text="Compared with graphs-streams")).to_be_in_viewport()
    page.get_by_role("link", name="All processes").click()
    expect(page.locator(".files a")).to_have_text(names[::-1])
    drop_files(page, {str(at): unpacked("graphs-streams") + bytes(at) for at in range(6)})
    expect(page.get_by_role("alert")).to_contain_text("were closed: 1, 0.")


@pytest.mark.parametrize(
    "saved", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig"))]
)
def test_pytorchs_own_page_is_read_as_its_snapshot(lab, saved):
    from torch.cuda._memory_viz import trace_plot

    (lab.folder / "trace.html").write_bytes(saved(trace_plot(loaded("fragmented-oom"))))
    found, expected = (lab.json("report", file) | {"name": ""} for file in ("trace.html", path("fragmented-oom")))
    assert found == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps({"log": LOG, "stream": "stderr"}), "Run `vramscope explain file`"),
        ('<html><body><img src="data:image/png;base64,AAAA"></body></html>', "only a picture"),
        ('<html><script>const local_files = [{"name": "snapshot.pickle", "base64": "gASV', "ends too early"),
    ],
)
def test_a_log_or_a_page_with_no_whole_snapshot_is_named_as_such(lab, content, cause):
    (lab.folder / "file").write_text(content)
    assert cause in lab.fails("report", "file")


def test_a_recording_follows_the_moment_in_its_link_and_says_that_it_is_cut_short(standin, page):
    recorder, file = standin.command("record", "run.jsonl"), standin.folder / "run.jsonl"
    until(lambda: file.exists() and file.read_text().count("\n") >= 2)
    script = standin.script(POOLED)

    def recorded_at(mib):
        """The time of a sample in which the script has that much."""
        until(lambda: last_ledgers(file).get(script.pid, {}).get("total_bytes") == mib * MIB)
        return last_ledgers(file)[script.pid]["time"]

    before = recorded_at(1742)
    until(lambda: last_ledgers(file, since=before + 0.1))
    script.run("cuda.allocate(1024)")
    recorded_at(1742 + 1024)
    process = standin.listed(script.pid)["id"]
    recorder.kill()
    file.write_bytes(file.read_bytes() + b'{"type": "cha')
    start = json.loads(file.read_text().splitlines()[1])["time"]
    server = standin.serve(file, "--no-browser", command="open")
    page.goto(f"{server.link}&process={process}")
    sentence = page.locator(".sentence")
    expect(sentence).to_contain_text("Holds 2.7 GiB")
    expect(page.get_by_label("Recording")).to_contain_text("Incomplete")
    page.goto(f"{server.url}/#process={process}&at={before}")
    expect(sentence).to_contain_text("Holds 1.7 GiB")
    page.goto(f"{server.url}/#process={process}&at={start}")
    expect(page.locator(".empty h3")).to_have_text("puppet.py has not started yet")
    page.go_back()
    expect(sentence).to_contain_text("Holds 1.7 GiB")
    page.go_back()
    expect(sentence).to_contain_text("Holds 2.7 GiB")


@pytest.mark.parametrize(("token", "status"), [("look", "Live, read-only"), ("wrong", "Locked")])
def test_a_lesser_token_leaves_the_owners_in_place(standin, page, token, status):
    server = standin.serve(VRAMSCOPE_LOOK_TOKEN="look")
    page.goto(server.link)
    expect(page.locator(".status")).to_have_text("Live")
    other = page.context.new_page()
    other.goto(f"{server.url}/#token={token}")
    expect(other.locator(".status")).to_have_text(status)
    page.reload()
    expect(page.locator(".status")).to_have_text("Live")


def test_a_browser_that_has_only_the_look_token_keeps_it(standin, page):
    page.goto(f"{standin.serve(VRAMSCOPE_LOOK_TOKEN='look').url}/#token=look")
    expect(page.locator(".status")).to_have_text("Live, read-only")
    page.reload()
    expect(page.locator(".status")).to_have_text("Live, read-only")


def test_a_process_opens_at_its_top(standin, page):
    standin.script(POOLED)
    page.set_viewport_size({"width": 700, "height": 300})
    open_process(page, standin.serve(), "puppet.py")
    expect(page.locator(".pool")).to_have_count(2)
    expect(page).to_have_url(re.compile("process="))
    assert page.evaluate("scrollY") == 0
