import os
import shutil
from contextlib import contextmanager


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")))


def age_maps(page, seconds):
    """Makes every map that the page fetches that much older, as a busy process's large one is."""

    def age(route):
        answer = route.fetch().json()
        route.fulfill(json=answer | {"time": answer["time"] - seconds})

    page.route("**/map", age)
