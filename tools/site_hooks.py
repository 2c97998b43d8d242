"""MkDocs hooks, so that pages which are written to be read in the repository also make a site.

The README becomes the first page, and each file outside docs/ that a page links to gets a page.
Equations become MathML, which browsers draw without a script or a font from the network.
"""

import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parent.parent
_OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)")
_EQUATION = re.compile(r"^```math\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README, and a page for each linked file."""
    files.append(File.generated(config, "index.md", content=_as_seen_from_docs("README.md")))
    texts = [file.content_string for file in files.documentation_pages()]
    for name in sorted({name for text in texts for name in _OUTSIDE_LINK.findall(text)}):
        if name.endswith(".md"):
            content = _as_seen_from_docs(name)
        else:
            text = (ROOT / name).read_text(encoding="utf-8")
            content = f"# {name}\n\n````{Path(name).suffix[1:]}\n{text}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _page_of(name), content=content, inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point links at those pages, and turn equations into MathML."""
    markdown = _OUTSIDE_LINK.sub(lambda link: f"]({_page_of(link[1])}", markdown)
    return _EQUATION.sub(
        lambda found: f'<div class="equation">{convert(found[1], display="block")}</div>', markdown
    )


def _page_of(name: str) -> str:
    return re.sub(r"\W", "-", name.lower()) + ".md"


def _as_seen_from_docs(name: str) -> str:
    """Return a page of the repository's root, with its links as a page in docs/ would have them."""
    text = (ROOT / name).read_text(encoding="utf-8")
    return re.sub(r"\]\((?!https?:|#)", "](../", text).replace("](../docs/", "](")
