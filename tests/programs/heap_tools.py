"""What the tests of the search have at hand."""

import json
import os
import sys
import traceback

import torch
import vramscope

MODULES = "asyncio, atexit, collections, functools, gc, numpy, signal, sys, threading, torch, types, vramscope, weakref"


def big(mib=8):
    return torch.ones(mib * 2**18)


def found():
    return {holder["path"]: holder for holder in vramscope.holders("cpu") if holder["retained_bytes"] >= 2**20}


def in_fork(code, expression):
    """Run `code` in a fork's `__main__`, and return the value that `expression` then has."""
    reading, writing = os.pipe()
    if os.fork() == 0:
        try:
            scope = vars(sys.modules["__main__"])
            exec(f"import {MODULES}\nfrom heap_tools import big, found\n{code}", scope)
            answer = {"value": eval(expression, scope)}
        except BaseException:
            answer = {"error": traceback.format_exc()}
        with open(writing, "w") as pipe:
            json.dump(answer, pipe)
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    assert os.wait()[1] == 0
    assert "error" not in json.loads(answer), json.loads(answer)["error"]
    return json.loads(answer)["value"]
