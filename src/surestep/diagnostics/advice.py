"""Advice that names only flags which the run's own command would take and use."""

import re
from typing import Any

from surestep.config import RUN_GROUPS, setting_names
from surestep.settings.serving import UNUSED

_REFUSED_BY_KIND = {
    "batched": ("workers", "envs", "ray", "max_episode_steps"),
    "instance": ("workers", "envs", "ray", "eval_every", "tune"),
}


class Advice:
    """Words advice for a run. `settings` are as in its settings.toml."""

    def __init__(self, settings: dict[str, Any]) -> None:
        record = settings.get("record")
        kind = str(record.get("kind")) if isinstance(record, dict) else ""
        refused = {*UNUSED, "tune"} if settings.get("serve") else {"copies"}
        refused.update(_REFUSED_BY_KIND.get(kind, ()))
        if settings.get("network"):
            refused.update(("distribution", "memory"))
        if settings.get("critic", "adam") != "adam":
            refused.add("critic_epochs")
        if settings.get("central_critic") or settings.get("see_previous"):
            refused.add("see_previous")
        if settings.get("memory", "none") != "none":
            refused.add("memory")
        if settings.get("launch") is None and "algo" in settings:
            refused.add("copies")
        self._refused, self._settings = refused, settings

    def takes(self, name: str) -> bool:
        """Return whether the run's command takes a setting, as far as that is known."""
        is_of_runs = name in ("algo", "copies", "tune", *setting_names(*RUN_GROUPS))
        is_known = is_of_runs or name in self._settings or "algo" not in self._settings
        return is_known and name not in self._refused

    def __call__(self, *options: str) -> str:
        """Return a sentence of those options that can be followed, or "" if none can."""
        possible = [
            option
            for option in filter(None, options)
            if all(self.takes(x.replace("-", "_")) for x in re.findall(r"--([a-z-]+)", option))
        ]
        text = ", or ".join(possible)
        return f"{text[0].upper()}{text[1:]}." if text else ""
