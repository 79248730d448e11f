"""Sorts this interpreter's opcodes into the few kinds that the analysis's `lookups/bytecode.rs` tells apart."""

from __future__ import annotations

import functools
import opcode
import sys

# From these versions on, so many low bits of the argument are flags.
_FLAG_BITS = {
    "LOAD_GLOBAL": ((3, 11), 1),
    "LOAD_ATTR": ((3, 12), 1),
    "LOAD_SUPER_ATTR": ((3, 12), 2),
    "IMPORT_NAME": ((3, 15), 2),
}
_KINDS = {
    "global": "LOAD_NAME LOAD_GLOBAL DELETE_NAME DELETE_GLOBAL LOAD_FROM_DICT_OR_GLOBALS",
    "attribute": "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR DELETE_ATTR IMPORT_NAME IMPORT_FROM",
    "store_attribute": "STORE_ATTR",
    "constant": "LOAD_CONST",
    "return_constant": "RETURN_CONST",
    "end": "RETURN_VALUE RERAISE RAISE_VARARGS",
    "extended": "EXTENDED_ARG",
    "cache": "CACHE",
}
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE")


@functools.cache
def kinds() -> list[tuple[str, int]]:
    """For each opcode, its kind and a detail: the flag bits of a load, or whether a jump is always taken."""
    found = [("other", 0)] * 256
    by_name = {name: kind for kind, names in _KINDS.items() for name in names.split()}
    for name, number in opcode.opmap.items():
        if number >= len(found):
            continue
        if number in opcode.hasjabs or number in opcode.hasjrel:
            direction = "jump_to" if number in opcode.hasjabs else "jump_back" if "BACKWARD" in name else "jump"
            found[number] = (direction, int(name in _ALWAYS_JUMPS))
        elif name in by_name:
            since, bits = _FLAG_BITS.get(name, ((), 0))
            found[number] = (by_name[name], bits if sys.version_info >= since else 0)
    return found
