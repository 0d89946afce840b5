"""Runs the examples in the README and in docs/, and follows their links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)")

# One interpreter runs a whole page, so that a block can use the names that earlier ones made.
RUNNER = """
import subprocess
for language, text in {steps!r}:
    if language == "python":
        exec(compile(text, "<example>", "exec"))
    else:
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", text], check=True)
"""


def steps(page):
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        for step in [text] if language == "python" else COMMAND.findall(text):
            yield language, step


def run_python(arguments, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env={**os.environ, "PATH": path}, check=True)


@pytest.mark.parametrize("page", [each for each in PAGES if any(steps(each))], ids=lambda p: p.name)
def test_the_examples_on_a_page_run(page, tmp_path):
    for folder in ("examples", "test"):  # commands are written as if from the repository's root
        (tmp_path / folder).symlink_to(ROOT / folder)
    run_python(["-c", RUNNER.format(steps=list(steps(page)))], tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in LINK.findall(prose):
        linked = page.parent / name if name else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), (name, anchor)


def test_the_demo_runs(tmp_path):
    run_python([ROOT / "examples" / "demo.py"], tmp_path)
