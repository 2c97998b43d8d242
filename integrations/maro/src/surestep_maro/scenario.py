"""MARO's container scenario: its topologies, its 21 actions, and whole episodes."""

from __future__ import annotations

import os
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

from maro.simulator import Env
from maro.simulator.scenarios import cim
from maro.simulator.scenarios.cim.common import Action, ActionType, DecisionEvent

from surestep_maro.requirements import BadInput

CHOICES, NO_ACTION = 21, 10


def topologies() -> list[str]:
    folder = Path(next(iter(cim.__path__))) / "topologies"
    return sorted(path.parent.name for path in folder.glob("*/config.yml"))


def make_env(topology: str, duration: int) -> Env:
    """`topology` is one of MARO's, or a folder with a config.yml."""
    known = topologies()
    if topology not in known:
        if not os.path.isfile(os.path.join(topology, "config.yml")):
            hint = "".join(f" Did you mean {x}?" for x in get_close_matches(topology, known, 1))
            raise BadInput(
                f"There is no topology {topology!r}.{hint} MARO has {', '.join(known)}. "
                "A folder with a config.yml works too."
            )
        topology = os.path.abspath(topology)
    try:
        return Env(scenario="cim", topology=topology, durations=duration)
    except Exception as error:
        raise BadInput(f"MARO cannot use the topology {topology}: {error!r}") from error


def action_for(choice: int, event: DecisionEvent) -> Action:
    """0 loads all the empty containers that it can, 10 none, and 20 discharges all."""
    share, scope = abs(choice - NO_ACTION) / NO_ACTION, event.action_scope
    if choice <= NO_ACTION:
        return Action(event.vessel_idx, event.port_idx, round(share * scope.load), ActionType.LOAD)
    # Those that had to leave already, to make room for full ones, count towards the share.
    wanted = share * (scope.discharge + event.early_discharge) - event.early_discharge
    count = round(wanted if wanted > 0 else share * scope.discharge)
    return Action(event.vessel_idx, event.port_idx, count, ActionType.DISCHARGE)


def play(env: Env, seed: int, choose: Callable[[DecisionEvent], int]) -> int:
    """One episode's container shortage."""
    env.set_seed(seed)
    env.reset(keep_seed=True)
    _, event, is_done = env.step(None)
    while not is_done:
        _, event, is_done = env.step(action_for(choose(event), event))
    return int(env.metrics["container_shortage"])
