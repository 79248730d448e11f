"""Two finished recordings, and a reader for one that is still being written."""

import json
import zlib

from .lab import ROOT

DEMO = ROOT / "crates/store/demo/story.jsonl.gz"
NOTEBOOKS = ROOT / "tests/recordings/notebooks.jsonl.gz"


def written_records(file):
    content = file.read_bytes() if file.exists() else b""
    if file.suffix == ".gz":
        content = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS).decompress(content)
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


def last_ledgers(*files, since=0):
    """The last ledger of each PID, and the time of its file's last sample. A file with no sample `since` has none."""
    found = {}
    for file in files:
        samples = [record for record in written_records(file) if record["type"] in ("state", "change")]
        if not samples or samples[-1]["time"] < since:
            continue
        for sample in samples:
            for process in sample.get("processes", []) + sample.get("memory", []):
                for ledger in process["memory"]:
                    found[int(process["id"].partition("-")[0])] = ledger | {"time": samples[-1]["time"]}
    return found
