import re
import shlex

import pytest

from surestep.cli.parser import parse
from tests import settings_tables
from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_settings_tables_are_current():
    assert settings_tables.PAGE.read_text() == settings_tables.current_page(), "run `make format`"


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_samples_run(page):
    assert run_python("\n".join(blocks(page, "python")))


def test_every_command_in_the_docs_parses():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^surestep (.*)", text, re.MULTILINE)
    assert {parse(shlex.split(line, comments=True))["command"] for line in commands} == {
        "train",
        "resume",
        "eval",
        "serve",
        "client",
        "check",
        "export",
        "report",
        "sweep",
    }


def test_every_link_between_files_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in anchors, (page.name, name, anchor)
