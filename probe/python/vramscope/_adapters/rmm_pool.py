"""Reads how much of an RMM pool is free, which RMM does not tell, from the pool's C++ object.

Nothing is taken on trust. The object is the one whose blocks add up to the size that RMM reports, and its free lists
are those whose every block lies in one of them. A wrong address reads as None, and a list that changes meanwhile fails
these checks.
"""

from __future__ import annotations

from .._native import read_words
from .._typing import Any, NamedTuple

_WORD = 8
# How far into an object its pointers and members are looked for, in words.
_POINTERS = 4
_MEMBERS = 48
_MAX_BLOCKS = 10_000

Block = tuple[int, int]


class Contents(NamedTuple):
    free: int
    maximum: int | None


def _tree(header: list[int], words: int) -> list[tuple[int, list[int]]] | None:
    """The address and the words of each value in a `std::set` or a `std::map`."""
    _, _, root, _, _, count = header
    nodes = [root]
    values: list[tuple[int, list[int]]] = []
    while nodes and len(values) < count <= _MAX_BLOCKS:
        address = nodes.pop()
        if (node := read_words(address, 4 + words)) is None:
            return None
        nodes += filter(None, node[2:4])
        values.append((address + 4 * _WORD, node[4:]))
    return values if values and not nodes and len(values) == count else None


def _list(head: int, first: int, count: int) -> list[Block] | None:
    blocks: list[Block] = []
    while first != head:
        if len(blocks) >= min(count, _MAX_BLOCKS) or (node := read_words(first, 4)) is None:
            return None
        first, _, address, size = node
        blocks.append((address, size))
    return blocks if len(blocks) == count else None


def _free_bytes(header: list[int], taken: list[Block]) -> int | None:
    """Each value of the map is a stream, an event, a table of functions and a `std::list` of blocks."""
    lists = [_list(at + 3 * _WORD, value[3], value[5]) for at, value in _tree(header, 6) or ()]
    blocks = [block for one in lists for block in one or ()]
    is_inside = (any(start <= at and at + size <= start + whole for start, whole in taken) for at, size in blocks)
    return sum(size for _, size in blocks) if lists and None not in lists and all(is_inside) else None


def _contents_at(address: int, size: int) -> Contents | None:
    """The free lists come first. The size is followed by an optional maximum, and by the set of blocks taken."""
    members = read_words(address, _MEMBERS) or []
    for at in (at for at, word in enumerate(members[:-8]) if word == size):
        taken = [(start, whole) for _, (start, whole) in _tree(members[at + 3 : at + 9], 2) or ()]
        if sum(whole for _, whole in taken) == size:
            found = (_free_bytes(members[start : start + 6], taken) for start in range(at - 5))
            if (free := next((free for free in found if free is not None), None)) is not None:
                return Contents(free, members[at + 1] if members[at + 2] & 0xFF else None)
    return None


def contents(pool: Any) -> Contents | None:
    size = pool.pool_size()
    direct = read_words(id(pool), type(pool).__basicsize__ // _WORD) or []
    # In newer versions the object is shared, and one more pointer away.
    indirect = [word for address in direct for word in read_words(address, _POINTERS) or ()]
    return next(filter(None, (_contents_at(address, size) for address in direct + indirect)), None) if size else None
