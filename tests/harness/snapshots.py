import gzip
import lzma
import pickle
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "snapshots"


def path(name):
    return next(FOLDER.glob(f"{name}.pickle.*"))


def unpacked(name):
    return (lzma if path(name).suffix == ".xz" else gzip).decompress(path(name).read_bytes())


def loaded(name):
    return pickle.loads(unpacked(name))


def report(lab, content, *flags):
    file = lab.folder / "any name"
    file.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return lab.json("report", file, *flags)


def verdicts(found):
    return [
        (one["kind"], one["cause"], one["line"].split()[0] if one["kind"] == "leak" and one["line"] else None)
        for one in found["findings"]
    ]
