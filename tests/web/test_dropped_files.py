"""Folders and files of one name on the page, and a page whose server is replaced by another."""

import gzip

import pytest
from harness.browser import drag_paths, drop_files, drop_paths
from harness.snapshots import path, unpacked
from playwright.sync_api import expect

LOG = "[rank2]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 900.00 GiB\n"


@pytest.fixture
def folder(lab):
    job = lab.folder / 'run "7" é'
    (job / "logs").mkdir(parents=True)
    (job / "rank0.pickle").write_bytes(unpacked("graphs-streams"))
    (job / "rank1.pickle.gz").write_bytes(path("fragmented-oom").read_bytes())
    (job / "logs/job.log.gz").write_bytes(gzip.compress(LOG.encode()))
    (job / "train.py").write_text(f"# {LOG}")
    for number in range(120):
        (job / f"logs/quiet-{'x' * number}.txt").write_text("fine")
    return job


def replace(lab, server, *files, **options):
    server.process.kill()
    server.process.wait()
    return lab.serve(*files, "--no-browser", command="open", port=server.port, **options)


@pytest.mark.parametrize("is_dropped", [True, False])
def test_a_folder_opens_as_the_job_that_the_command_reports(standin, page, folder, is_dropped):
    server = standin.serve()
    page.goto(server.link)
    if is_dropped:
        drop_paths(page, folder)
    else:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Open a job's folder").click()
        chooser.value.set_files(folder)
    expect(page.locator("h1")).to_have_text(folder.name)
    sent, expected = server.get("job")["report"], standin.json("report", folder.name)
    assert [rank["rank"] for rank in sent["ranks"]] == [0, 1, 2]
    for rank in sent["ranks"]:
        rank.pop("snapshot", None)
    assert sent == expected
    page.get_by_role("link", name="rank1.pickle.gz").click()
    expect(page.locator("h1")).to_have_text("rank1.pickle.gz")
    expect(page.locator(".finding")).to_contain_text("fragmentation")
    page.go_back()
    page.reload()
    expect(page.get_by_role("row")).to_have_count(4)
    page.set_viewport_size({"width": 250, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 250
    assert page.locator("[role=cell]").evaluate_all(
        "all => all.every(cell => cell.getBoundingClientRect().right <= 250)"
    )
    for width in (250, 480, 900):
        page.set_viewport_size({"width": width, "height": 800})
        rows = [
            [cell.bounding_box() for cell in row.locator("> div").all()[:3]] for row in page.get_by_role("row").all()
        ]
        assert all(len({box["y"] for box in row}) == 1 for row in rows)
        assert len({tuple(box["x"] for box in row) for row in rows}) == 1


REDRAW_UNDER_POINTER = """after => {
    const box = document.body.appendChild(document.createElement("div"));
    const draw = () => box.innerHTML = '<p style="position: fixed; inset: 0"></p>';
    draw();
    after.forEach(kind => addEventListener(kind, draw));
}"""


@pytest.mark.parametrize("after", [["dragover"], ["dragenter", "dragover"]])
def test_a_drop_arrives_though_the_page_redraws_what_is_under_the_pointer(standin, page, after):
    page.goto(standin.serve().link)
    page.evaluate(REDRAW_UNDER_POINTER, after)
    drop_paths(page, path("fragmented-oom"))
    expect(page.locator("h1")).to_contain_text("fragmented-oom")
    expect(page.locator(".dropping")).to_have_count(0)


@pytest.mark.parametrize("steps", [["dragEnter"], ["dragEnter", "dragOver", "dragOver"]])
def test_a_drag_that_ends_elsewhere_leaves_the_page_usable(standin, page, steps):
    page.goto(standin.serve().link)
    drag_paths(page, [path("fragmented-oom")], *steps)
    expect(page.locator(".dropping")).to_be_visible()
    drag_paths(page, [], "dragCancel")
    page.mouse.move(200, 200)
    expect(page.locator(".dropping")).to_have_count(0)


def test_a_folder_with_no_job_and_a_body_that_is_no_form_are_refused(standin, page):
    server, empty = standin.serve(VRAMSCOPE_LOOK_TOKEN="look"), standin.folder / "notes"
    empty.mkdir()
    page.goto(server.link)
    drop_paths(page, empty)
    expect(page.get_by_role("alert")).to_contain_text("The folder has no files")
    (empty / "todo.txt").write_text("buy milk")
    drop_paths(page, empty)
    expect(page.get_by_role("alert")).to_contain_text("No file in notes is a snapshot")
    assert "multipart/form-data" in server.http.post("job", content=LOG).json()["detail"]
    assert server.http.post("job", files={"file": ("job.log", LOG)}).is_success
    assert server.http.get("job", headers={"Authorization": "Bearer look"}).status_code == 403


@pytest.mark.parametrize("options", [{}, {"VRAMSCOPE_TOKEN": "kept"}])
def test_the_link_of_the_next_server_on_the_port_shows_its_own_file(lab, page, options):
    first = lab.serve(path("graphs-streams"), "--no-browser", command="open", **options)
    page.goto(first.link)
    expect(page.locator("h1")).to_contain_text("graphs-streams")
    page.goto(replace(lab, first, path("fragmented-oom"), **options).link)
    expect(page.locator("h1")).to_contain_text("fragmented-oom")


def test_trying_again_with_an_old_token_asks_for_the_new_one(lab, page):
    first = lab.serve(path("fragmented-oom"), "--no-browser", command="open")
    page.goto(first.link)
    expect(page.locator(".lines")).to_be_visible()
    first.process.kill()
    first.process.wait()
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    second = replace(lab, first, path("fragmented-oom"))
    page.get_by_role("button", name="Try again").click()
    page.get_by_label("Token").fill(second.link)
    expect(page.get_by_text("Bearer")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator(".scrubber")).to_contain_text("Event 0 of")


def test_files_of_one_name_are_told_apart(standin, page):
    page.goto(standin.serve().link)
    for name in ("graphs-streams", "fragmented-oom"):
        drop_files(page, {"snap.pickle": unpacked(name)})
        expect(page.locator("h1")).to_contain_text("snap.pickle")
    page.locator(".files").get_by_role("button").click()
    title, other = page.locator("h1").inner_text(), page.locator(".files a").inner_text()
    assert title != other and title.startswith("snap.pickle (")
    expect(page.locator(".changes h2")).to_have_text(f"Compared with {other}")


def test_a_comparisons_report_names_both_files_with_the_folders_that_tell_them_apart(lab, page):
    for name, content in [("old", "graphs-streams"), ("new", "fragmented-oom")]:
        (lab.folder / name).mkdir()
        (lab.folder / name / "snap.pickle").write_bytes(unpacked(content))
    files = [lab.folder / "new/snap.pickle", "--against", lab.folder / "old/snap.pickle"]
    assert "Compared with old/snap.pickle" in lab.cli("report", *files, "--html")
    page.set_content((lab.folder / "snap.pickle.html").read_text())
    expect(page.locator("h1")).to_have_text("new/snap.pickle")
    expect(page.get_by_text("Compared with old/snap.pickle")).to_be_visible()
    page.goto(lab.serve(*files, "--no-browser", command="open").link)
    expect(page.locator(".changes h2")).to_have_text("Compared with old/snap.pickle")
