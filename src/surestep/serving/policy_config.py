"""The setting `policy_config`: settings for each named policy, read once at a run's start."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surestep.config import gather
from surestep.errors import InputError, brief, log
from surestep.settings.algorithms import Algorithm, algorithm_class
from surestep.settings.files import written_settings

# smarties' files give this to the whole run. Any other setting of a run is refused later.
_OF_THE_RUN = "checkpoint_steps"


def with_policy_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Return serve's settings, with each policy's own as a table in place of its file.

    As in smarties, a settings_00.json beside a settings.json is for the policy named 00. The flags
    win over such a file, as they do over settings.json. They only add to a file that was named.
    """
    sources = given.get("policy_config") or {}
    if not isinstance(sources, Mapping):
        texts = sources if isinstance(sources, list | tuple) else [sources]
        sources = dict(str(text).partition("=")[::2] for text in texts)
        if len(sources) < len(texts) or not all(map(all, sources.items())):
            raise InputError(f"policy_config takes NAME=FILE, once a name; got {brief(texts)}.")
    named = set(map(str, sources))
    if (
        isinstance(config := given.get("config"), str | os.PathLike)
        and Path(config).name == "settings.json"
    ):
        beside = {
            x.stem[-2:]: x for x in sorted(Path(config).parent.glob("settings_[0-9][0-9].json"))
        }
        for name in sorted(beside.keys() - sources.keys()):
            log.warning(f"The policy {name} takes its settings from {beside[name]}.")
        sources = beside | dict(sources)
    tables = {str(name): _table_of(source) for name, source in sources.items()}
    for name, table in tables.items():
        if table.get("algo"):
            own = algorithm_class(table["algo"]).model_fields
            flags = written_settings({x: y for x, y in given.items() if x in own})
            tables[name] = flags | table if name in named else table | flags
    return given | {"policy_config": tables} if tables else given


def _table_of(source: Any) -> dict[str, Any]:
    """Return the settings of a file, a dict, or an object such as `TRPO(max_kl=0.02)`."""
    if not isinstance(source, Mapping):
        source = {"algo" if isinstance(source, Algorithm) else "config": source}
    values = {name: value for name, value in gather(dict(source)).items() if name != _OF_THE_RUN}
    if isinstance(kind := values.get("algo"), type):
        if getattr(kind, "learner", None):
            raise InputError("policy_config takes built-in algorithms, and settings of the run's.")
        values["algo"] = getattr(kind, "name", None)
    return written_settings(values)
