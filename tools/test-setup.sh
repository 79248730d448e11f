#!/bin/sh
# Makes the test environment in $1: PyTorch, the test tools, eslint, Chromium, Prometheus, nginx, tmux and systemd.
set -eu
environment=$1
install=".tools/uv/bin/uv --quiet --no-cache pip install --python $environment"
# micromamba's cache would keep each package's archive, and what was unpacked from it.
export CONDA_PKGS_DIRS="$PWD/.tools/downloads"
trap 'rm -rf "$CONDA_PKGS_DIRS"' EXIT

if [ ! -x "$environment/bin/python" ]; then
    # conda-forge has a CPU build of PyTorch. PyPI's brings 3 GB of CUDA libraries with it, and MKL would add 0.8 GB.
    if command -v micromamba >/dev/null; then
        micromamba create -qy -p "$PWD/$environment" -c conda-forge python=3.12 'pytorch=2.13=cpu_generic*' numpy pip
    else
        "$PYTHON" -m venv "$environment"
        $install 'torch==2.13.*' numpy
    fi
fi
$install -r tools/test-requirements.txt

mkdir -p .tools/node
cp tools/eslint.config.mjs .tools/node
npm install --silent --no-package-lock --prefix .tools/node eslint@9 @eslint/js@9 globals@16 \
    typescript@5.9.3 typescript-eslint@8.77.0

# The oldest and the newest CPython that the probe is tested in.
for version in 3.10 3.15; do
    if command -v micromamba >/dev/null && [ ! -d .tools/pythons/$version ]; then
        micromamba create -qy -p "$PWD/.tools/pythons/$version" -c conda-forge python=$version
    fi
done

if command -v apt-get >/dev/null && [ "$(uname -m)" = x86_64 ] && [ ! -d .tools/glibc ]; then
    "$environment/bin/python" tools/newest_glibc.py .tools/glibc
fi

# These come from conda-forge where they can, since Debian's packages would start services.
if command -v micromamba >/dev/null && [ ! -d .tools/servers ]; then
    micromamba create -qy -p "$PWD/.tools/servers" -c conda-forge prometheus nginx openssl curl zstd
fi
PATH=$PWD/.tools/servers/bin:$PATH:/usr/sbin
missing=
command -v "${CHROMIUM:-chromium}" >/dev/null || missing=chromium
for program in prometheus nginx openssl curl zstd tmux; do
    command -v $program >/dev/null || missing="$missing $program"
done
command -v systemd-analyze >/dev/null || missing="$missing systemd"
if [ -n "$missing" ]; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The tests need these programs: $missing. Install them with your system's package manager." >&2
        echo "With micromamba, all but Chromium, tmux and systemd come from conda-forge. Set CHROMIUM if Chromium has another name." >&2
        exit 1
    fi
    apt-get update -qq
    apt-get install -qq -y --no-install-recommends $missing
fi
