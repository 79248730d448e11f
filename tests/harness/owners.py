"""Reads a process's owners, and checks what must hold of every such list."""


def checked_owners(lab, pid, device=0):
    """One GPU's part, with its owners also by label."""
    (part,) = lab.json("owners", pid, "--device", device)["devices"]
    sizes = [owner["size_bytes"] for owner in part["owners"]]
    assert sum(sizes) + part["unnamed_bytes"] == part["total_bytes"] == lab.nvml(pid, device)
    assert sizes == sorted(sizes, reverse=True)
    assert all(owner["why"].endswith(".") and owner["advice"].endswith(".") for owner in part["owners"])
    return part | {"by_label": {owner["label"]: owner for owner in part["owners"]}}


def assert_all_is_named(lab, pid):
    part = checked_owners(lab, pid)
    assert part["unnamed_bytes"] <= part["total_bytes"] / 100, part
    return part["by_label"]
