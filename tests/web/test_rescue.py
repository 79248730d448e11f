"""The page shows a call that is waiting for memory, and then its rescue."""

import signal

from harness.rescues import job, neighbour
from playwright.sync_api import expect


def test_a_waiting_call_is_shown_and_then_marked_as_rescued(standin, page):
    server, other = standin.serve(), neighbour(standin, 12000, probe=False)
    script = job(standin, VRAMSCOPE_WAIT="5min")
    script.send("_result = take(8192)")
    page.goto(server.link)
    page.get_by_role("row").filter(has_text="Waiting for 8.0 GiB").get_by_role("link").first.click()
    expect(page.get_by_text("A request for 8.0 GiB has been waiting for free memory")).to_be_visible()
    other.process.kill()
    assert script.receive() == 0
    expect(page.get_by_text("Rescued", exact=True)).to_be_visible()
    expect(page.get_by_text("has been waiting")).to_have_count(0)
    expect(page.locator(".announcement")).to_contain_text("Rescued from a refused request for 8.0 GiB")
    expect(page.locator(".log")).to_contain_text("waited or spilled")


def test_an_open_page_does_not_pause_a_rescued_script_for_a_search(standin, page):
    other, script = neighbour(standin, 12000, probe=False), job(standin, VRAMSCOPE_WAIT="5min")
    server = standin.serve()
    with page.expect_response("**/holders"):
        page.goto(f"{server.link}&process={server.process_of(script.pid, lambda it: it['memory'])['id']}")
    searches = []
    page.on("request", lambda request: request.url.endswith("/holders") and searches.append(request))
    script.send("_result = take(8192)")
    expect(page.get_by_text("has been waiting")).to_be_visible()
    other.process.kill()
    assert script.receive() == 0
    expect(page.get_by_text("Rescued", exact=True)).to_be_visible()
    # A search would come sooner than the map that follows this allocation.
    for _ in range(2):
        with page.expect_response("**/map"):
            script.run("take(64)")
    assert not searches


def test_a_parked_process_that_waits_says_so_once(standin, page):
    script = neighbour(standin, 8000, VRAMSCOPE_WAIT="5min")
    standin.cli("park", script.pid, "--yes")
    other = neighbour(standin, 12000, probe=False)
    script.send("_result = take(2)")
    page.goto(standin.serve().link)
    page.get_by_role("row").filter(has_text="Waiting to wake").get_by_role("link").first.click()
    expect(page.locator(".sentence")).to_have_text("Parked, with 8.3 GiB in host RAM.")
    expect(page.locator(".notice", has_text="for room to wake")).to_have_count(1)
    expect(page.locator(".hero .primary")).to_have_count(0)
    other.process.kill()
    assert script.receive() == 0
    page.locator(".brand").click()
    expect(page.get_by_text("Waiting to wake")).to_have_count(0)


def test_settings_that_a_stopped_probe_has_not_told_are_unknown(standin, page):
    script = job(standin, VRAMSCOPE_RESCUE="off")
    script.process.send_signal(signal.SIGSTOP)
    server = standin.serve()
    process = server.process_of(script.pid, lambda process: process["probe_trouble"])
    assert process["rescue"] is None
    page.goto(f"{server.link}&process={process['id']}")
    expect(page.get_by_text("does not answer").first).to_be_visible()
    expect(page.locator(".rescue")).to_have_count(0)
    script.process.send_signal(signal.SIGCONT)
    expect(page.locator(".rescue select")).to_have_value("off")
