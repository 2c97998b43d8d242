"""The manual: its generated parts are current, its samples run, and its site stands alone."""

import http.server
import json
import re
import shlex
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import surestep as ss
from surestep.cli.parser import parse
from tests.browser import chromium, show
from tests.helpers import ROOT, run_python
from tools import generated_docs

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_generated_parts_are_current():
    files = generated_docs.current_files()
    stale = [path.name for path, text in files.items() if path.read_text(encoding="utf-8") != text]
    assert stale == [], "run `make format`"


def test_the_citation_and_the_upgrade_page_name_this_version():
    assert f"\nversion: {ss.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    title = (DOCS / "upgrading.md").read_text(encoding="utf-8").partition("\n")[0]
    assert title.endswith(ss.__version__.rpartition(".")[0])


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_samples_run(page):
    assert run_python("\n".join(blocks(page, "python")))


@pytest.mark.slow
def test_the_notebook_shows_one_bar_and_the_report_and_its_agent_beats_the_controller():
    notebook = nbformat.read(DOCS / "tutorial.ipynb", as_version=4)
    checks = (
        "assert result.differences['proportional'].low > 0\n"
        "assert abs(exported['predict']([1.0, 1.0]) - agent.predict([1.0, 1.0])) < 1e-5"
    )
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(notebook, timeout=240).execute()

    def shown_by(start):
        (cell,) = (cell for cell in notebook.cells if cell.source.startswith(start))
        return cell.outputs

    outputs = shown_by("agent = ss.train")
    (bar,) = (each.data["text/html"] for each in outputs if each.output_type == "display_data")
    assert bar.startswith('<progress value="100000" max="100000">')
    assert not any("steps/s" in each.get("text", "") for each in outputs)
    (report,) = shown_by("ss.report")
    assert report.data["text/html"].startswith("<iframe")
    assert "&lt;svg" in report.data["text/html"]
    assert "image/png" in shown_by("from IPython.display")[0].data


@pytest.mark.slow
def test_the_c_sample_of_serve_trains(cli):
    (sample,) = blocks(DOCS / "serve.md", "c")
    solver = """
        static void sim_reset(double *x) { x[0] = x[1] = x[2] = x[3] = 0; }
        static int sim_step(double *action, double *x, double *reward) {
            x[0] += action[0], *reward = 1;
            return 0;
        }
        int main"""
    Path("app.c").write_text(sample.replace("int main", solver))
    assert cli("client", "c")[0] == 0
    subprocess.run(["cc", "-Wall", "-Werror", "app.c", "-o", "app"], check=True)
    rows = []
    ss.serve(launch="./app", steps=2048, quiet=True, callback=lambda row, _: rows.append(row))
    assert rows[0]["episode_return"] == 200


def test_every_command_in_the_docs_parses():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^surestep (.*)", text, re.MULTILINE)
    assert {parse(shlex.split(line, comments=True))["command"] for line in commands} == {
        *("train", "resume", "eval", "serve", "client", "check", "export", "report", "sweep")
    }


def test_every_link_between_files_leads_somewhere():
    broken = []
    for page in PAGES:
        text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, name, anchor))
    assert broken == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_site_fits_a_phone_and_loads_nothing_from_the_network(tmp_path):
    site = tmp_path / "site"
    build = sys.executable, "-m", "mkdocs", "build", "--site-dir", site
    subprocess.run(build, cwd=ROOT, check=True)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, chromium() as window:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}/"
        for name, shown in (
            ("index", "img"),
            ("trpo", "math mfrac"),
            ("python", ".doc-function"),
            ("settings", "table"),
        ):
            show(window, f"{home}{name}.html", 390)
            assert window.find_elements("css selector", f"article {shown}"), name
            assert window.execute_script("return document.documentElement.scrollWidth") <= 390, name
        events = [json.loads(each["message"])["message"] for each in window.get_log("performance")]
        server.shutdown()
    requests = [x["params"] for x in events if x["method"] == "Network.requestWillBeSent"]
    urls = {each["request"]["url"] for each in requests if each["documentURL"].startswith(home)}
    assert f"{home}search/search_index.json" in urls
    assert [url for url in urls if not url.startswith((home, "data:"))] == []
    for page in site.glob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]*(src|href)="(https?:)?//', page.read_text())
