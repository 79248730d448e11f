"""The manual's commands run, its links lead somewhere, and its generated page is current."""

import os
import re
import signal
import subprocess
import sys

import vramscope
from harness.lab import ROOT, SITE

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_tutorials_commands_print_what_it_shows(no_gpu):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    (program,) = [text for language, text in blocks if language == "python"]
    (no_gpu.folder / "job.py").write_text(program)
    commands = "".join(text for language, text in blocks if language == "sh")
    shell = no_gpu.start(["setsid", "bash", "-ec", commands], stdout=subprocess.PIPE, PYTHONPATH=SITE)
    try:
        output = shell.communicate(timeout=120)[0]
    except subprocess.TimeoutExpired:
        os.killpg(shell.pid, signal.SIGKILL)
        raise
    assert shell.returncode == 0
    shown = [line for language, text in blocks if language == "text" for line in text.splitlines()]
    rest = output
    for line in ["job.py", *shown]:
        assert line in rest, output
        rest = rest.partition(line)[2]


def test_the_python_reference_is_current_and_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert page == subprocess.check_output([sys.executable, ROOT / "tools/python_reference.py"], text=True)
    assert [name for name in vramscope.__all__ if f"vramscope.{name}" not in page] == []


def test_every_action_of_the_probe_has_a_python_function_and_a_row_in_the_manual():
    commands = [command for command, *_ in vramscope._native.actions()]
    assert "reclaim" in commands
    for command in commands:
        assert command.replace("-", "_") in vramscope.__all__
        assert f"| `{command}" in (ROOT / "docs/actions.md").read_text()


def test_links_lead_to_files_and_headings_that_exist():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())]
    assert len(links) > 40
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page, link)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link
