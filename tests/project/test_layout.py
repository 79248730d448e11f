"""Code lies where ARCHITECTURE.md says it runs, and no modules depend on each other in a cycle."""

import graphlib
import re
import subprocess
from collections import defaultdict

import pytest
from harness.lab import ROOT

SOURCES = sorted(
    folder
    for pattern in ("*/src", "crates/*/src", "probe/*/src")
    for folder in ROOT.glob(pattern)
    if any(folder.glob("*.rs"))
)


def linked_by(package):
    command = ["cargo", "tree", "--locked", "--package", package, "--edges=normal", "--prefix=none"]
    return {line.split()[0] for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()}


@pytest.mark.parametrize(
    ("package", "may_link"),
    [
        ("protocol", ""),
        ("analysis", "protocol"),
        ("web", "protocol analysis render"),
        ("python", "protocol analysis render system gpu probe"),
        ("native", "protocol analysis render system gpu probe"),
        ("server", "protocol analysis render system gpu host"),
    ],
)
def test_each_part_links_only_what_runs_where_it_does(package, may_link):
    ours = {name.removeprefix("vramscope-") for name in linked_by(f"vramscope-{package}") if "vramscope" in name}
    assert ours == {package, *may_link.split()}


def test_only_the_gpu_crate_names_the_drivers_calls():
    calls = re.compile(r"\b(cu[A-Z]\w+|nvml[A-Z]\w+)\(|nvml_wrapper|cudarc")
    naming = {folder for folder in SOURCES for file in folder.rglob("*.rs") if calls.search(file.read_text())}
    assert naming == {ROOT / "crates/gpu/src"}


def used_paths(tree):
    """`a::{b, c::d}` as [a, b] and [a, c, d]."""
    prefixes, path = [[]], []
    for token in [*re.findall(r"\w+(?: as \w+)?|[{},]", tree), ","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in ",}":
            path = [*path, token.split()[0]]
            continue
        elif path:
            yield prefixes[-1] + path
        if token == "}":
            prefixes.pop()
        path = []


def dependencies(source):
    """For each module, the modules beside it that it or its submodules use."""
    uses, exported = {}, {}
    for file in source.rglob("*.rs"):
        module = tuple(
            part for part in file.relative_to(source).with_suffix("").parts if part not in ("lib", "main", "mod")
        )
        text = file.read_text().partition("#[cfg(test)]")[0]
        trees = re.findall(r"^(?:pub )?use ([^;]+);", text, re.M) + re.findall(
            r"(?<!use )\b(?:crate|super)(?:::\w+)+", text
        )
        starts = {"crate": (), "super": module[:-1]}
        paths = [path for tree in trees for path in used_paths(tree)]
        uses[module] = [(*starts.get(path[0], (*module, path[0])), *path[1:]) for path in paths]
        exported |= {(*module, path[-1]): path for path in uses[module]}
    graph = defaultdict(set)
    for module, paths in uses.items():
        for path in (exported.get(path, path) for path in paths if module[-1:] != ("tests",)):
            depth = next((at + 1 for at, pair in enumerate(zip(module, path, strict=False)) if pair[0] != pair[1]), 0)
            if depth and path[:depth] in uses:
                graph["::".join(module[:depth])].add("::".join(path[:depth]))
    return graph


def cycle_in(source):
    try:
        graphlib.TopologicalSorter(dependencies(source)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.parent.name)
def test_no_modules_depend_on_each_other_in_a_cycle(source):
    assert cycle_in(source) == []


def test_a_cycle_is_seen_through_a_folder_and_a_name_that_is_passed_on(tmp_path):
    (tmp_path / "a").mkdir()
    files = {"lib": "pub use a::A;", "a/mod": "", "a/inner": "use crate::{b::{B, C}};", "b": "use crate::A;"}
    for name, text in files.items():
        (tmp_path / f"{name}.rs").write_text(text)
    assert set(cycle_in(tmp_path)) == {"a", "b"}
