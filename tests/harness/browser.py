import base64
import os
import shutil
from contextlib import contextmanager

CHROMIUM = os.environ.get("CHROMIUM", "chromium")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(CHROMIUM))


def age_maps(page, seconds):
    """Makes every map that the page fetches that much older, as a busy process's large one is."""

    def age(route):
        answer = route.fetch().json()
        route.fulfill(json=answer | {"time": answer["time"] - seconds, "revision": 7})

    page.route("**/map", age)
    page.route("**/map?known=7*", lambda route: route.fulfill(status=204))


def drop_files(page, files):
    """Drops them on the page, each newer than the one before."""
    script = """files => {
        const dataTransfer = new DataTransfer();
        files.forEach(([name, text], at) => {
            const bytes = Uint8Array.from(atob(text), letter => letter.charCodeAt(0));
            dataTransfer.items.add(new File([bytes], name, { lastModified: at }));
        });
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.get_by_role("main").wait_for()
    page.evaluate(script, [[name, base64.b64encode(content).decode()] for name, content in files.items()])


def drag_paths(page, paths, *steps):
    page.get_by_role("main").wait_for()
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in steps:
        session.send("Input.dispatchDragEvent", {"type": step, "x": 100, "y": 100, "data": data})


def drop_paths(page, *paths):
    """Drops real files or folders, as a file manager does."""
    drag_paths(page, paths, "dragEnter", "dragOver", "drop")
