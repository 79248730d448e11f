"""Unpacks the glibc of Debian's unstable suite into a folder, so that `attach` is tested on it."""

import lzma
import re
import subprocess
import sys
import tempfile
from urllib.request import urlopen


def fetch(url: str) -> bytes:
    with urlopen(url, timeout=120) as answer:
        return bytes(answer.read())


def main(folder: str) -> None:
    """The mirror is the one that this machine's apt uses."""
    targets = subprocess.check_output(
        ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"], text=True
    )
    mirror = next((uri for uri in targets.split() if uri.endswith("/debian/")), None)
    if mirror is None:
        print("This machine has no Debian mirror, so `attach` is not tested on the newest glibc.", file=sys.stderr)
        return
    index = lzma.decompress(fetch(f"{mirror}dists/sid/main/binary-amd64/Packages.xz")).decode()
    path = re.findall(r"^Filename: (\S+/libc6_\S+)$", index, re.MULTILINE)[-1]
    with tempfile.NamedTemporaryFile() as package:
        package.write(fetch(mirror + path))
        package.flush()
        subprocess.run(["dpkg-deb", "--extract", package.name, folder], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
