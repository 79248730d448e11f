"""What the tests of `swap` share. Their tensors need no kernel, so they also work on the stand-in runtime."""

import subprocess
import sys

import pytest

from . import MIB
from .parts import PROGRAMS

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
SETUP = """
import ctypes, os, sys, threading, time, torch, vramscope
def take(mib, mark=7):
    '''Its first and its last bytes have values.'''
    tensor = torch.empty(int(mib * 2**20), dtype=torch.uint8, device="cuda")
    for end in (tensor[:3], tensor[-3:]): end.copy_(torch.tensor([mark, 1, 2], dtype=torch.uint8))
    return tensor
def marks(*tensors):
    assert all(one.is_cuda and one[:3].tolist()[1:] == [1, 2] and one[:3].tolist() == one[-3:].tolist() for one in tensors)
    return [one[:1].tolist()[0] for one in tensors]
def place(tensor): return hex(tensor.data_ptr())
"""
both_allocators = pytest.mark.parametrize("allocator", [{}, EXPANDABLE], ids=["default", "expandable"])


def swap(gpu, pid, *words):
    return gpu.json("swap", pid, *words, "--yes")


def swapped(gpu, pid):
    return gpu.ledger(pid).get("swapped_bytes", 0) // MIB


def skipped(gpu, pid, *words):
    return gpu.fails("swap", pid, *words, "--yes")


class TrainerJob:
    """Runs `leaking_trainer.py` in a folder of its own."""

    def __init__(self, lab, watched=True):
        (folder := lab.folder / f"trainer-{len(lab.children)}").mkdir()
        command = [
            "env",
            "-C",
            folder,
            *["vramscope", "run", "--"] * watched,
            sys.executable,
            PROGRAMS / "leaking_trainer.py",
        ]
        self.folder, self.process = (
            folder,
            lab.start(command, stdout=subprocess.PIPE, CUBLAS_WORKSPACE_CONFIG=":4096:8"),
        )

    def times(self):
        file = self.folder / "steps"
        return [float(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def finish(self):
        (self.folder / "go").touch()
        return self.process.communicate()[0].partition("DIGEST")[2]
