"""The tables of docs/settings.md, made from the settings classes. `make format` rewrites them."""

from surestep.cli.parser import algorithm_groups, described, flag_for, is_switch
from surestep.registry import BUILT_IN
from surestep.settings.algorithms import built_in_algorithm
from surestep.settings.run import CheckSettings, EnvSettings, EvalSettings, Experiment, Operation
from surestep.settings.serving import Acting, Serving
from surestep.settings.sweeping import SweepSettings
from tests.helpers import ROOT

ALGORITHMS = {name: built_in_algorithm(name) for name in BUILT_IN}
PAGE = ROOT / "docs" / "settings.md"
MARK = "<!-- `make format` writes the rest of this page from the settings classes. -->\n"
GROUPS = {
    "The run": Experiment.model_fields,
    "The environment": EnvSettings.model_fields,
    "Where and how it runs": Operation.model_fields,
    **{f"For {title}": fields for title, fields in algorithm_groups(ALGORITHMS).items()},
    "`eval`": EvalSettings.model_fields,
    "`check`": CheckSettings.model_fields,
    "`sweep`": SweepSettings.model_fields,
    "`serve`": Serving.model_fields | Acting.model_fields,
}


def current_page():
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for title, fields in GROUPS.items():
        lines += [f"## {title}\n", "| Setting | Flag | Meaning |", "|---|---|---|"]
        for name, field in fields.items():
            flag = flag_for(name)
            usage = f"--[no-]{flag[2:]}" if is_switch(field) else f"{flag} {field.title}"
            cells = f"`{name}`", f"`{usage}`", described(field)
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(current_page())
