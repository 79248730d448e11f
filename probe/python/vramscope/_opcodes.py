"""Sorts this interpreter's opcodes into the few kinds that `search/bytecode.rs` tells apart."""

from __future__ import annotations

import functools
import opcode
import sys

# From these versions on, the low bit of the argument is a flag.
_FLAG_SINCE = {"LOAD_GLOBAL": (3, 11), "LOAD_ATTR": (3, 12)}
_KINDS = {
    "global": "LOAD_NAME LOAD_GLOBAL DELETE_NAME DELETE_GLOBAL",
    "attribute": "LOAD_ATTR LOAD_METHOD DELETE_ATTR",
    "store_attribute": "STORE_ATTR",
    "local": "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW",
    "two_locals": "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW",
    "store_and_local": "STORE_FAST_LOAD_FAST",
    "cell": "LOAD_DEREF LOAD_CLOSURE",
    "constant": "LOAD_CONST",
    "number": "LOAD_SMALL_INT",
    "slice": "BUILD_SLICE",
    "subscript": "BINARY_SUBSCR DELETE_SUBSCR",
    "operator": "BINARY_OP",
    "store_item": "STORE_SUBSCR",
    "call": "PRECALL CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_FUNCTION_EX CALL_METHOD",
    "iterate": "GET_ITER",
    "end": "RETURN_VALUE RETURN_CONST RERAISE RAISE_VARARGS",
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
        elif name == "BINARY_OP":
            # From 3.14 on, a subscript is the operator with this number.
            operators = [symbol for _, symbol in vars(opcode)["_nb_ops"]]
            found[number] = ("operator", operators.index("[]")) if "[]" in operators else ("other", 0)
        elif name == "LOAD_COMMON_CONSTANT" and -1 in (constants := vars(opcode).get("_common_constants", ())):
            found[number] = ("minus_one", constants.index(-1))
        elif name in by_name:
            found[number] = (by_name[name], int(sys.version_info >= _FLAG_SINCE.get(name, (4,))))
    return found
