"""Owners, a step's peak and named phases on the page, in real Chromium."""

import re

from harness import MIB, until
from harness.browser import drop_files
from harness.page import POOLED, open_process
from harness.peaks import START, start
from harness.snapshots import path
from playwright.sync_api import expect


def test_a_button_records_a_step_and_a_what_if_redraws_it(lab, page):
    job, server = start(lab), lab.serve()
    open_process(page, server, "small_model.py")
    card = page.locator(".peak-card")
    card.get_by_role("button", name="Record a step").click()
    expect(card).to_contain_text("Nothing in the step shows which axis is the batch.")
    box = card.get_by_label("The program runs batches of")
    for wrong in ("-3", "1.5", "0"):
        box.fill(wrong)
        box.press("Enter")
        expect(card.locator(".warning")).to_contain_text(f'The batch size cannot be "{wrong}"')
    box.fill("7")
    box.press("Enter")
    expect(card.locator(".warning")).to_have_text("A batch of 7 could not be followed through this step.")
    box.fill(" 16")
    card.get_by_role("button", name="Record again").click()
    expect(card).to_contain_text("With a batch of 16, the step peaks at")
    expect(card).to_contain_text("int64[16, 32]. Axis 0 is the batch (its size was given), and axis 1 is the sequence.")
    expect(card.get_by_role("button", name="Sequence length of 128")).to_be_visible()
    picture = card.get_by_role("img")
    before = picture.get_attribute("aria-label")
    card.get_by_role("button", name="Batch of 64").click()
    expect(picture).not_to_have_attribute("aria-label", before)
    expect(card.locator(".how")).to_contain_text("batch_size=64")
    expect(card.get_by_title(re.compile(r"^layers\.\*\.up: "))).to_be_visible()
    expect(card).to_contain_text("By module (* is all layers together)")
    page.wait_for_url(re.compile("what_if="))
    page.reload()
    expect(card.locator(".how")).to_contain_text("batch_size=64")
    expect(box).to_have_value("16")
    card.get_by_role("button", name="Batch of 64").click()
    expect(picture).to_have_attribute("aria-label", before)

    job.kill()
    expect(page.locator(".sentence")).to_contain_text("has exited")
    expect(picture).to_have_attribute("aria-label", before)
    until(lambda: job.pid in [past["pid"] for past in server.get("history/processes")["processes"]])
    page.reload()
    expect(picture).to_have_attribute("aria-label", before)
    expect(card.get_by_role("button", name="Record a step")).to_have_count(0)


def test_a_step_is_fetched_when_one_has_been_recorded_and_not_before(lab, page):
    """Jupyter logs a warning for each request that fails."""
    job, statuses = start(lab), []
    page.on("response", lambda response: response.url.endswith("/peak") and statuses.append(response.status))
    open_process(page, lab.serve(), "small_model.py")
    expect(page.locator(".pick").first).to_be_visible()
    lab.cli("peak", job.pid)
    expect(page.locator(".peak-card .verdict")).to_contain_text("peaks at")
    assert statuses == [200]


def test_a_parked_process_keeps_its_step_after_a_reload(standin, page):
    script = standin.script(f"{POOLED}\n{START}job = Job(2)()")
    script.run("import vramscope\nwith vramscope.peak(device='cpu'): job()")
    server = standin.serve()
    until(lambda: server.http.get(f"processes/{server.process_of(script.pid, bool)['id']}/peak").is_success)
    standin.cli("park", script.pid, "--yes")
    open_process(page, server, "puppet.py")
    expect(page.locator(".sentence")).to_contain_text("Parked, with")
    expect(page.locator(".peak-card .verdict")).to_contain_text("peaks at")


def test_a_double_click_starts_waiting_for_a_step_and_that_can_be_stopped(lab, page):
    script = lab.script(START + "job = Job(2)()")
    open_process(page, lab.serve(), "puppet.py")
    page.get_by_role("button", name="Record a step").dblclick(delay=100)
    until(lambda: "already being recorded" in lab.fails("peak", script.pid, "--wait", "0.01s"))
    page.get_by_role("button", name="Stop waiting").click()
    until(lambda: "did not complete a step" in lab.fails("peak", script.pid, "--wait", "0.01s"))


def test_owners_are_listed_and_a_phase_is_marked_with_its_own_peak(standin, page):
    script, server = standin.script(POOLED), standin.serve()
    open_process(page, server, "puppet.py")
    owners = page.locator(".owners")
    owners.locator("summary", has_text="kernel stacks").click()
    expect(owners.locator("details[open] p")).to_contain_text("thread")
    expect(page.locator(".peak-card")).to_have_count(0)
    script.run("import contextlib, vramscope; block = contextlib.ExitStack()")
    script.run("block.enter_context(vramscope.phase('<b>validation')); cuda.churn(cuda.pool(), 64)")
    expect(page.locator(".sentence")).to_contain_text("Holds 1.8 GiB")
    script.run("block.close()")
    expect(page.locator(".mark.phase")).to_have_attribute("title", re.compile("^<b>validation: .*, peak "))
    (event,) = server.get("events", process=server.process_of(script.pid)["id"])["events"]
    assert (event["kind"], event["name"], event["memory"][0]["change_bytes"]) == ("phase", "<b>validation", 64 * MIB)


def test_a_snapshot_shows_its_purposes_and_its_named_phases(lab, page):
    page.goto(lab.serve().link)
    drop_files(page, {"gpt2.pickle.gz": path("gpt2").read_bytes()})
    expect(page.locator(".card", has_text="at the peak, by purpose")).to_contain_text("Parameters 475 MiB")
    expect(page.locator(".card", has_text="each named phase")).to_contain_text("Optimizer.step#AdamW.step 4 times")
    expect(page.locator(".mark.phase").first).to_be_visible()


GROWING = """
import threading, torch
model, rows = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.Linear(64, 8)), 500
optimizer = torch.optim.SGD(model.parameters())
def train():
    while True: model(torch.ones(rows, 256)).sum().backward(); optimizer.step(); optimizer.zero_grad()
threading.Thread(target=train, daemon=True).start()
"""


def test_a_batch_size_that_was_given_for_one_step_is_not_assumed_for_the_next(lab, page):
    script = lab.script(GROWING)
    open_process(page, lab.serve(), "puppet.py")
    card = page.locator(".peak-card")
    record, box = card.get_by_role("button", name="Record a step"), card.get_by_label("The program runs batches of")
    for rows in (500, 2000):
        script.run(f"rows = {rows}")
        record.click()
        expect(card).to_contain_text(f"float32[{rows}, 256]")
        expect(card).not_to_contain_text("With a batch of")
        expect(box).to_have_value("")
        box.fill(str(rows))
        record.click()
        expect(card).to_contain_text(f"With a batch of {rows},")
