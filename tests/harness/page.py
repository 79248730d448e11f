"""What the tests of the page share: its colours, programs to show in it, and ways to look at it."""

import io

from PIL import Image

IN_USE, CACHED, STRANDED, UNCLAIMED = (0x2B, 0x7F, 0xD0), (0x4C, 0xC9, 0xA6), (0xE6, 0x9F, 0x00), (0xCC, 0x79, 0xA7)
CONTEXT = (0x98, 0xA2, 0xB3)
POOLED = "import raw_cuda as cuda; cuda.start(); cuda.allocate(200); cuda.churn(cuda.pool(), 16, -1008)"
TWO_GPUS = """
import ctypes, raw_cuda as cuda
for ordinal, mib in enumerate([384, 5120]):
    cuda.start(ordinal)
    pool = cuda.made("cuDeviceGetDefaultMemPool", ordinal)
    cuda.call("cuMemPoolSetAttribute", pool, cuda.RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(2**64 - 1)))
    cuda.churn(pool, -mib)
"""


def shares(canvas, column=None):
    """The share of each colour in a canvas, or in its column at that share of the width."""
    image = Image.open(io.BytesIO(canvas.screenshot())).convert("RGB")
    if column is not None:
        image = image.crop((x := int(column * image.width), 0, x + 1, image.height))
    return {colour: count / (image.width * image.height) for count, colour in image.getcolors(2**24)}


def open_process(page, server, name):
    page.goto(server.link)
    page.get_by_role("row").get_by_role("link", name=name).click()


def in_menu(view, name):
    """Opens the menu of actions, and returns that button."""
    view.get_by_label("More actions").click()
    return view.locator(".menu").get_by_role("button", name=name)
