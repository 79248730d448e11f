"""Code lies where ARCHITECTURE.md says it runs, and no modules depend on each other in a cycle."""

import re
import subprocess
from itertools import pairwise

import pytest
from harness.lab import ROOT
from harness.sources import cycle_in, parse_rust, python_imports, python_uses, rust_uses, tokens

SOURCES = sorted(
    folder
    for pattern in ("*/src", "crates/*/src", "probe/*/src")
    for folder in ROOT.glob(pattern)
    if any(folder.glob("*.rs"))
)
DRIVER_CALL = re.compile(r"(cu|nvml)[A-Z]\w+")
DRIVER_CRATES = ("nvml_wrapper", "cudarc")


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
        ("store", "protocol analysis render system"),
        ("server", "protocol analysis render system gpu host store"),
    ],
)
def test_each_part_links_only_what_runs_where_it_does(package, may_link):
    ours = {name.removeprefix("vramscope-") for name in linked_by(f"vramscope-{package}") if "vramscope" in name}
    assert ours == {package, *may_link.split()}


def tokens_in(source):
    return [token for file in source.rglob("*.rs") for token in tokens(parse_rust(file))]


def names_the_driver(source):
    return any(
        token.startswith(DRIVER_CRATES) or (following == "(" and DRIVER_CALL.fullmatch(token))
        for token, following in pairwise(tokens_in(source))
    )


def lacks_its_ban_on_unsafe(source):
    if "unsafe" in tokens_in(source):
        return False
    roots = [parse_rust(file) for file in (source / "lib.rs", source / "main.rs") if file.exists()]
    return not all("#![forbid(unsafe_code)]" in ("".join(tokens(item)) for item in root.children) for root in roots)


def write(folder, suffix, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).with_suffix(suffix).write_text(text)
    return folder


def test_only_the_gpu_crate_names_the_drivers_calls():
    assert set(filter(names_the_driver, SOURCES)) == {ROOT / "crates/gpu/src"}


@pytest.mark.parametrize(
    ("code", "is_named"),
    [
        ("fn f() { driver.cuInit(0); }", True),
        ("fn f() { check!(nvmlInit_v2()); }", True),
        ("use nvml_wrapper_sys::bindings;", True),
        ('// cuInit(0)\nconst TEXT: &str = "cuInit(0)";', False),
    ],
)
def test_a_drivers_call_is_seen_in_code_and_not_in_text(tmp_path, code, is_named):
    assert names_the_driver(write(tmp_path, ".rs", {"lib": code})) == is_named


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.parent.name)
def test_a_crate_with_no_unsafe_code_forbids_it(source):
    assert not lacks_its_ban_on_unsafe(source), "Add #![forbid(unsafe_code)] to the crate's root."


@pytest.mark.parametrize(
    ("code", "is_lacking"),
    [("// unsafe, #![forbid(unsafe_code)]", True), ("#![forbid(unsafe_code)]", False), ("unsafe fn f() {}", False)],
)
def test_a_comment_is_neither_unsafe_code_nor_a_ban_on_it(tmp_path, code, is_lacking):
    assert lacks_its_ban_on_unsafe(write(tmp_path, ".rs", {"lib": code + "\n"})) == is_lacking


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.parent.name)
def test_no_modules_depend_on_each_other_in_a_cycle(source):
    assert cycle_in(rust_uses(source)) == []


def test_a_cycle_is_seen_through_a_folder_and_a_name_that_is_passed_on(tmp_path):
    files = {"lib": "pub use a::A;", "a/mod": "", "a/inner": "use crate::{b::{B, C}};", "b": "use crate::A;"}
    assert set(cycle_in(rust_uses(write(tmp_path, ".rs", files)))) == {"a", "b"}


@pytest.mark.parametrize(
    ("code", "is_cycle"),
    [
        ("fn f() { use super::a::{self as other}; }", True),
        ("fn f(it: crate::a::A) {}", True),
        ('fn f() { println!("{}", crate::a::A); }', True),
        ('struct B { #[serde(with = "crate::a")] field: u8 }', True),
        ("#[cfg(test)]\nmod tests {}\nuse crate::a::A;", True),
        ("#[cfg(test)]\nmod tests { use crate::a::A; }", False),
        ("/// See [`crate::a::A`].\nfn f() {}", False),
    ],
)
def test_a_use_counts_wherever_it_is_but_for_tests_and_comments(tmp_path, code, is_cycle):
    assert bool(cycle_in(rust_uses(write(tmp_path, ".rs", {"a": "use crate::b::B;", "b": code})))) == is_cycle


def test_no_python_modules_import_each_other_in_a_cycle():
    assert cycle_in(python_uses(ROOT / "probe/python/vramscope")) == []


def test_a_python_cycle_is_seen_through_a_folder_and_an_import_in_a_function(tmp_path):
    files = {"a/__init__": "", "a/inner": "from ..b import B", "b": "import top.c", "c": "def f(): from . import a"}
    assert set(cycle_in(python_uses(write(tmp_path / "top", ".py", files)))) == {"top::a", "top::b", "top::c"}


def test_cargo_test_reaches_every_crate_that_has_a_test():
    command = ["cargo", "tree", "--locked", "--depth=0", "--prefix=none"]
    tested = subprocess.check_output(command, cwd=ROOT, text=True)
    with_tests = {source.parent for source in SOURCES for file in source.rglob("*.rs") if "#[test]" in file.read_text()}
    assert ROOT / "crates/analysis" in with_tests
    assert [crate for crate in with_tests if f"({crate})" not in tested] == []


def test_no_test_module_is_imported():
    """What two of them share goes in the harness. The cases are left out: they are notebooks, and need not parse."""
    files = [file for file in (ROOT / "tests").rglob("*.py") if not file.is_relative_to(ROOT / "tests/cases")]
    modules = {file.stem for file in files if file.stem.startswith("test_")}
    assert [(file.name, path) for file in files for path in python_imports(file) if modules & set(path)] == []
