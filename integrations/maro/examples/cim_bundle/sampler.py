"""The task as MARO's container example poses it, except that ports may share their rewards."""

from typing import Any

import numpy as np
from maro.rl.rollout import AbsEnvSampler, CacheElement
from maro.simulator.scenarios.cim.common import DecisionEvent

from surestep_maro.scenario import action_for

OF_PORTS = ["empty", "full", "on_shipper", "on_consignee", "booking", "shortage", "fulfillment"]
OF_VESSELS = ["empty", "full", "remaining_space"]
TICKS_SEEN, PORTS_SEEN = 6, 4
STATE_SIZE = TICKS_SEEN * PORTS_SEEN * len(OF_PORTS) + len(OF_VESSELS)
WEIGHTS = 0.97 ** np.arange(99)  # of the ticks after a decision


class ContainerSampler(AbsEnvSampler):
    """With `shares_reward`, each port gets that of all. Otherwise one without orders gets none."""

    def __init__(self, *arguments: Any, shares_reward: bool) -> None:
        self._shares_reward = shares_reward
        super().__init__(*arguments, reward_eval_delay=len(WEIGHTS))

    def state_at(self, event: DecisionEvent) -> np.ndarray:
        ports, vessels = event.snapshot_list["ports"], event.snapshot_list["vessels"]
        ticks = [max(event.tick - back, 0) for back in range(TICKS_SEEN)]
        ahead = vessels[event.tick : event.vessel_idx : "future_stop_list"]
        route = [event.port_idx, *map(int, ahead)]
        return np.r_[
            ports[ticks:route:OF_PORTS], vessels[event.tick : event.vessel_idx : OF_VESSELS]
        ]

    def _get_global_and_agent_state_impl(self, event: DecisionEvent, tick: Any = None) -> tuple:
        state = self.state_at(event)
        return state, {event.port_idx: state}

    def _translate_to_env_action(self, action_dict: dict, event: DecisionEvent) -> dict:
        return {port: action_for(int(choice[0]), event) for port, choice in action_dict.items()}

    def _get_reward(self, env_action_dict: dict, event: DecisionEvent, tick: int) -> dict:
        ticks = list(range(tick + 1, tick + 1 + len(WEIGHTS)))
        ports = self.env.agent_idx_list if self._shares_reward else [event.port_idx]
        counts = self.env.snapshot_list["ports"][ticks : ports : ["fulfillment", "shortage"]]
        met, missed = counts.reshape(len(ticks), -1, 2).sum(1).T
        return {event.port_idx: np.float32(WEIGHTS @ (met - missed))}

    def _post_step(self, cache_element: CacheElement) -> None:
        self._info["shortage"] = self.env.metrics["container_shortage"]

    _post_eval_step = _post_step

    def post_collect(self, info_list: list, ep: int) -> None:
        self._note("shortage", info_list, ep)

    def post_evaluate(self, info_list: list, ep: int) -> None:
        self._note("evaluation_shortage", info_list, ep)

    def _note(self, name: str, info_list: list, episode: int) -> None:
        """MARO writes `metrics` to metrics_full.csv."""
        self.metrics = {name: np.mean([info["shortage"] for info in info_list])}
        print(f"episode {episode}: {name} {self.metrics[name]:,.0f}", flush=True)
