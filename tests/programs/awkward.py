"""Python programs that are hard to attach to. They behave as those of awkward.c do, and need no package."""

import os
import sys
import time


def computing():
    assert sum(n * n for n in range(20_000)) == 2_666_466_670_000


def sleeping():
    start = time.monotonic()
    time.sleep(0.3)
    assert time.monotonic() - start >= 0.3


def importing():
    for name in ("fractions", "decimal", "csv", "difflib", "pprint"):
        __import__(name)
        del sys.modules[name]


def forking():
    if (child := os.fork()) == 0:
        import signal

        signal.alarm(20)
        import contextlib, typing, weakref, zlib  # noqa: E401, F401, I001

        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def threads():
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(30) as pool:
        assert sum(pool.map(len, [b"x" * 9999] * 100)) == 999_900


def awaiting():
    import asyncio

    start = time.monotonic()
    asyncio.run(asyncio.sleep(0.3))
    assert time.monotonic() - start >= 0.3


def listing():
    for _ in sys.modules:
        time.sleep(0.001)


def exiting():
    time.sleep(float(os.environ["SECONDS_LEFT"]))
    print("ok 0")
    sys.exit()


print("ready", flush=True)
longest = 0
while not os.path.exists(sys.argv[2]):
    start = time.monotonic()
    globals()[sys.argv[1]]()
    longest = max(longest, time.monotonic() - start)
print("ok", round(longest * 1e6))
