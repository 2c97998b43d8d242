"""Writes the parts of the docs that follow from the code or from another page.

They are the tables of settings, each algorithm's defaults, the commands' reference, and the
tutorial's notebook. `make format` rewrites them, and a test says when they are out of date.
"""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import nbformat
from pydantic.fields import FieldInfo

from surestep.cli.parser import algorithm_groups, build_parsers, flag_for, is_switch
from surestep.config import RUN_GROUPS, setting_names
from surestep.registry import BUILT_IN
from surestep.settings.algorithms import Algorithm, built_in_algorithm
from surestep.settings.help import MAIN_SETTINGS, described
from surestep.settings.run import EnvSettings, Experiment, Operation

DOCS = Path(__file__).parent.parent / "docs"
ALGORITHMS = {name: built_in_algorithm(name) for name in BUILT_IN}
BEGIN, END = "<!-- `make format` writes this part. -->\n", "<!-- End of the written part. -->\n"
SETTINGS = {
    "The run": Experiment.model_fields,
    "The environment": EnvSettings.model_fields,
    "Where and how it runs": Operation.model_fields,
    **{f"For {title}": fields for title, fields in algorithm_groups(ALGORITHMS).items()},
}
# An algorithm's page lists these beside the main settings.
NOTABLE = (
    *("damping", "cg_iterations", "reuse", "epochs", "minibatch", "critic_hidden", "target_delay"),
    *("policy_delay", "policy_batch_size", "policy_learning_rate", "target_entropy"),
    *("far_tolerance", "returns", "critic_rate_factor", "truncation", "population", "step_size"),
)
UNUSED_BY = {
    "cma": ("gamma", "learning_rate", "initial_std"),
    "dqn": ("initial_std", "target_delay"),
}


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *([x.replace("|", r"\|") for x in row] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def settings_tables() -> str:
    def row(name: str, field: FieldInfo) -> list[str]:
        flag = flag_for(name)
        usage = f"--[no-]{flag[2:]}" if is_switch(field) else f"{flag} {field.title}"
        return [f"`{name}`<br>`{usage}`", described(field)]

    return "\n".join(
        f"## {title}\n\n" + table(["Setting and flag", "Meaning"], map(row, group, group.values()))
        for title, group in SETTINGS.items()
    )


def defaults_table(algorithm: type[Algorithm]) -> str:
    """Return the defaults of an algorithm's main hyperparameters."""
    rows = []
    for name in (*MAIN_SETTINGS, *NOTABLE):
        field = algorithm.model_fields.get(name)
        if field and name != "limits" and name not in UNUSED_BY.get(algorithm.name, ()):
            default = described(field).partition("Default: ")[2].removesuffix(".")
            rows.append([f"`{name}`", default.removeprefix("auto, which is ")])
    return table(["Setting", "Default"], rows)


def commands() -> str:
    """Return each command's arguments, and the names of those that the settings' page has."""
    settings, parts = set(setting_names(*RUN_GROUPS, *ALGORITHMS.values())), []
    for name, parser in build_parsers()[1].items():
        rows, shared = [], []
        for group in parser._action_groups:
            for action in group._group_actions:
                is_alias = (group.title or "").startswith("the names of")
                if is_alias or action.help == argparse.SUPPRESS or action.dest in ("help", "debug"):
                    continue
                if action.dest in settings and _is_as_in_settings(group, action):
                    shared.append(action.option_strings[0])
                else:
                    rows.append([f"`{_usage(action)}`", (action.help or "").replace("%%", "%")])
        text = f"## `{name}`\n\n`{parser.usage}`\n\n{parser.description}\n\n"
        text += table(["Argument", "Meaning"], rows)
        if len(shared) > len(settings) / 2:
            text += "\nIt also takes the flags of the [settings](settings.md).\n"
        elif shared:
            flags = ", ".join(f"`{flag}`" for flag in shared)
            text += f"\nIt also takes these [settings](settings.md): {flags}.\n"
        parts.append(text)
    return "\n".join(parts)


def _is_as_in_settings(group: argparse._ArgumentGroup, action: argparse.Action) -> bool:
    """Return whether a flag that has a setting's name also has that setting's meaning."""
    if group.title in algorithm_groups(ALGORITHMS):
        return True
    fields = [x.model_fields[action.dest] for x in RUN_GROUPS if action.dest in x.model_fields]
    return bool(action.option_strings) and any(described(x) == action.help for x in fields)


def _usage(action: argparse.Action) -> str:
    if not action.option_strings:
        return "|".join(action.choices) if action.choices else str(action.metavar or action.dest)
    value = "" if action.nargs == 0 else f" {action.metavar or action.dest.upper()}"
    return action.option_strings[0] + value


def notebook(page: str) -> str:
    """Return a page as a notebook, whose cells make the output and pictures that the page shows."""
    page = re.sub(r"```text\n.*?```\n|<!-- page only -->.*?<!-- end -->\n", "", page, flags=re.S)
    page = re.sub(r"<!-- notebook only\n(.*?)-->\n", r"```python\n\1```\n", page, flags=re.S)
    cells = []
    for index, text in enumerate(re.split(r"```python\n(.*?)```\n", page, flags=re.S)):
        new_cell = nbformat.v4.new_code_cell if index % 2 else nbformat.v4.new_markdown_cell
        if text.strip():
            cells.append(new_cell(text.strip(), id=f"cell-{len(cells)}"))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    written = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    return nbformat.writes(written) + "\n"


def with_part(page: Path, part: str) -> str:
    before, rest = page.read_text(encoding="utf-8").split(BEGIN)
    return f"{before}{BEGIN}\n{part}\n{END}{rest.split(END)[1]}"


def current_files() -> dict[Path, str]:
    """Return what each file with a generated part should hold."""
    parts = {"settings": settings_tables(), "commands": commands()}
    parts |= {name: defaults_table(algorithm) for name, algorithm in ALGORITHMS.items()}
    files = {DOCS / f"{name}.md": with_part(DOCS / f"{name}.md", x) for name, x in parts.items()}
    tutorial = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    return files | {DOCS / "tutorial.ipynb": notebook(tutorial)}


if __name__ == "__main__":
    for path, text in current_files().items():
        path.write_text(text, encoding="utf-8")
