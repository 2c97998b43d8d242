"""What differs in a Jupyter notebook: progress is one bar that updates, and a report is shown."""

import html
import sys
from pathlib import Path
from typing import Any

REPORT_HEIGHT = 700  # pixels


def is_in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel. A terminal's IPython is not one."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """A progress bar in the output of the running cell. It needs no widget extension."""

    def __init__(self, label: str, total: int) -> None:
        from IPython.display import display

        self._label, self._total = label, total
        self._handle = display(self._content(0, ""), raw=True, display_id=True)

    def draw(self, steps: int, status: str) -> None:
        """Replace what the bar shows."""
        self._handle.update(self._content(steps, status), raw=True)

    def _content(self, steps: int, status: str) -> dict[str, str]:
        text = f"{self._label}  {status}"
        bar = f'<progress value="{steps}" max="{self._total}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} <samp>{html.escape(text)}</samp>"}


class ReportPath(type(Path())):  # type: ignore[misc]
    """The path of a report. As the last value of a notebook's cell, it shows the report."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        suffix = self.suffix.lower() if self.is_file() else ""
        if suffix == ".png":
            return {"image/png": self.read_bytes()}
        if suffix not in (".html", ".htm"):
            return {}
        # A frame keeps the report's styles apart from the notebook's.
        page = html.escape(self.read_text(encoding="utf-8"))
        style = f"width: 100%; height: {REPORT_HEIGHT}px; border: 0"
        return {"text/html": f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'}
