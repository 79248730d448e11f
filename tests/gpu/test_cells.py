"""Cells' figures, and `%vram`, with PyTorch's own counters."""

from harness import MIB, until


def test_peaks_are_exact_or_marked_and_the_users_statistics_stay(gpu):
    kernel, server = gpu.kernel(), gpu.serve()
    process = server.process_of(kernel.pid)["id"]
    kernel.run("import torch; take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device='cuda')")
    kernel.run("kept = take(100); take(900);")
    kernel.run("more = take(200)")
    with kernel.busy(before="for _ in range(4): held = None; held = take(300)", after="del held"):
        server.process_of(kernel.pid, lambda one: [it["in_use_bytes"] for it in one["memory"]] == [600 * MIB])
    kernel.run("del more")

    def cells():
        return [one for event in server.get("events", process=process)["events"] for one in event.get("memory", [])]

    until(lambda: len(cells()) == 4)
    seen = [(one["change_bytes"] / MIB, one["peak_bytes"] / MIB, one["peak_is_sampled"]) for one in cells()]
    assert seen == [(100, 1000, False), (200, 300, False), (0, 600, True), (-200, 300, False)]
    assert kernel.value("torch.cuda.max_memory_allocated()") == 1000 * MIB

    shown = kernel.show("%vram")
    assert "100 MiB  kept" in shown["text/plain"]
    assert "In [2], peak 1000 MiB" in shown["text/html"]
    assert "Freed" in kernel.show("%vram offload kept")["text/plain"]
    assert kernel.value("kept.device.type") == "cpu"
