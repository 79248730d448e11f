"""Seeded training gives the same bits whether or not it is read, searched and trimmed throughout."""

import subprocess
import sys

import pytest
from harness.parts import PROGRAMS

WAYS = ["plain", "graph", "compile", "profiler", "history", "fork", "spawn", "torchrun"]


@pytest.mark.parametrize("way", WAYS)
def test_the_weights_are_bit_identical(gpu, way):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"] if way == "torchrun" else []
    command = [sys.executable, *launcher, PROGRAMS / "training.py", way]
    alone = gpu.start(command, stdout=subprocess.PIPE, NCCL_SOCKET_IFNAME="lo")
    # So that it compiles everything itself.
    gpu.environment["TORCHINDUCTOR_CACHE_DIR"] = str(gpu.folder / "inductor")
    server = gpu.serve()
    (requests := gpu.folder / "requests").touch()
    environment = {"NCCL_SOCKET_IFNAME": "lo", "REQUESTS": str(requests)}
    watched = gpu.start(["vramscope", "run", "--", *command], stdout=subprocess.PIPE, **environment)
    pid = int(watched.stdout.readline())
    path, done = f"processes/{server.process_of(pid)['id']}", []

    def request(method, route, **options):
        answer = server.http.request(method, f"{path}/{route}", **options)
        with requests.open("a") as file:
            file.write(".")
        return answer.is_success

    while watched.poll() is None:
        answers = [request("GET", "map"), request("GET", "holders")]
        done.append(all([*answers, request("POST", "actions", json={"action": "empty_cache"})]))
        # A program is left some time of its own between two searches.
        gpu.cli("ps")
    expected = alone.communicate()[0].splitlines()[1:]
    print(f"\n{way}: {sum(done)} rounds, {expected}")
    assert (watched.returncode, alone.returncode, watched.stdout.read().splitlines()) == (0, 0, expected)
    assert sum(done) >= 5
    assert len(expected[0]) == 64
