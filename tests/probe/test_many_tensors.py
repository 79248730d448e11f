"""Heaps with enough tensors for the search to read their storages directly, and to fold like ones together."""

import pytest

COUNT = 20_000
# Each holds so many tensors of 64 bytes.
HEAPS = {
    "list": "x = [torch.ones(16) for _ in range(n)]",
    "dict": "x = {f'key {at}': torch.ones(16) for at in range(n)}",
    "set": "x = {torch.ones(16) for _ in range(n)}",
    "deque": "x = collections.deque(torch.ones(4, 4) for _ in range(n))",
    "numpy": "x = [numpy.ones(8) for _ in range(n)]",
    "mixed": "x = [[torch.ones(16), torch.ones(2, 4).double(), torch.from_numpy(numpy.ones(8))][at % 3] for at in range(n)]",
    "records": "x = [{'value': torch.ones(16)} for _ in range(n)]",
    "pairs": "x = [(torch.ones(16), at) for at in range(n)]",
    "objects": "x = [types.SimpleNamespace(a=torch.ones(16), b=[torch.ones(16)]) for _ in range(n // 2)]",
    "views": "x = list(torch.ones(n, 16))",
}
OF_X = "[one for one in vramscope.holders('cpu') if one['id'] == 'var:x'][0]"


@pytest.mark.parametrize("name", HEAPS)
def test_each_is_counted_once_and_clear_frees_them_all(forker, name):
    code = f"n = {COUNT}\n{HEAPS[name]}\nheld = {OF_X}\nreport = vramscope.clear('x', device='cpu')"
    held, report, left = forker(code, "[held, report, len(x)]")
    assert (held["retained_bytes"], held["tensor_count"]) == (64 * COUNT, COUNT)
    assert sum(shape["count"] for shape in held["shapes"]) == COUNT
    assert {one["size_bytes"] for one in held["remedies"]} == {64 * COUNT}
    assert (report["predicted_bytes"], report["freed_bytes"], left) == (64 * COUNT, 64 * COUNT, 0)


def test_those_that_are_shared_or_unlike_the_rest_are_told_apart(forker):
    code = f"""
x = [torch.ones(16) for _ in range({COUNT})]
alias, twin, x[9000] = x[7000], x[8000].detach(), big()
x[9001] = torch.ones(16, device="meta")
x[9002] = torch.ones(2**10)[:1].detach()
"""
    holders = forker(code, "{one['name']: one['retained_bytes'] for one in vramscope.holders('cpu')}")
    assert holders["x"] == 64 * (COUNT - 5) + 2**23 + 2**12
    assert holders["x + alias"] == holders["x + twin"] == 64


def test_records_with_other_fields_have_rows_of_their_own(forker):
    code = f"x = [{{'b' if at % 4 else 'a': torch.ones(16)}} for at in range({COUNT})]"
    rows = [(row["path"], row["count"], row["size_bytes"] // 64) for row in forker(code, OF_X)["parts"][0]["parts"]]
    assert rows == [("x[*]['b']", 15_000, 15_000), ("x[*]['a']", 5000, 5000)]


def test_one_in_the_middle_can_be_dropped_alone(forker):
    code = (
        f"x = [torch.full([16], float(at)) for at in range({COUNT})]; report = vramscope.drop('x[9000]', device='cpu')"
    )
    assert forker(code, "[report['freed_bytes'], len(x), x[9000][0].item()]") == [64, COUNT - 1, 9001]


def test_a_global_table_is_cleared_of_all_its_entries(forker):
    code = f"""
sys.modules["lib"] = lib = types.ModuleType("lib"); lib.TABLE = {{at: torch.ones(16) for at in range({COUNT})}}
report = vramscope.clear("lib.TABLE", device="cpu")
"""
    assert forker(code, "[report['freed_bytes'], lib.TABLE]") == [64 * COUNT, {}]


def test_the_search_leaves_no_object_behind_for_each_tensor(forker):
    code = f"x = [torch.ones(16) for _ in range({COUNT})]; before = sys.getallocatedblocks(); vramscope.holders('cpu')"
    assert forker(code, "sys.getallocatedblocks() - before") < COUNT / 2
