"""The ports as agents of `surestep serve`, with one policy."""

from __future__ import annotations

from typing import Any, NamedTuple

from maro.simulator import Env
from maro.simulator.scenarios.cim.common import DecisionEvent

from surestep_maro import scenario
from surestep_maro.requirements import BadInput
from surestep_maro.surestep_client import Server

OWN_NUMBERS = 10


class _Visit(NamedTuple):
    """A port's last decision."""

    observation: dict[str, Any]
    tick: int
    booked: int
    short: int
    short_everywhere: int


class Ports:
    """Each is rewarded with minus the whole system's shortage since its last decision.

    Its own shortage would give a port with containers to spare no reason to send them.
    """

    def __init__(self, env: Env, duration: int, server: Server) -> None:
        self._env, self._duration, count = env, duration, len(env.agent_idx_list)
        self._visits: dict[int, _Visit] = {}
        frame = env.current_frame
        self._unit = max(
            sum(each.empty for each in (*frame.ports, *frame.vessels)), 1
        )  # all of them
        parts = {
            "port": {"discrete": count},
            "next_port": {"discrete": count},
            "here": {"box": OWN_NUMBERS},
            "empty": {"box": count},
        }
        self._policy = server.declare({"dict": parts}, {"discrete": scenario.CHOICES})

    def play(self, seed: int) -> int:
        self._visits = {}
        shortage = scenario.play(self._env, seed, self._choose)
        if not self._visits:
            raise BadInput(f"No vessel arrives within {self._duration} ticks. Raise --duration.")
        for port, visit in self._visits.items():
            # It sees the time, so the end is the task's own, and nothing follows it.
            reward = (visit.short_everywhere - shortage) / self._unit
            self._policy.end(visit.observation, reward, agent=port, report={"shortage": shortage})
        return shortage

    def _choose(self, event: DecisionEvent) -> int:
        frame = self._env.current_frame
        port, vessel = frame.ports[event.port_idx], frame.vessels[event.vessel_idx]
        last = self._visits.get(event.port_idx, _Visit({}, -1, 0, 0, 0))
        ticks, short = (
            max(event.tick - last.tick, 1),
            sum(each.acc_shortage for each in frame.ports),
        )
        counts = (
            *(port.empty, port.full, port.on_shipper, port.on_consignee),
            *(vessel.empty, vessel.full, vessel.remaining_space),
            *((port.acc_booking - last.booked) / ticks, (port.acc_shortage - last.short) / ticks),
        )
        observation = {
            "port": event.port_idx,
            "next_port": vessel.future_stop_list[0],
            "here": [each / self._unit for each in counts] + [event.tick / self._duration],
            "empty": [each.empty / self._unit for each in frame.ports],
        }
        now = event.tick, port.acc_booking, port.acc_shortage, short
        self._visits[event.port_idx] = _Visit(observation, *now)
        reward = (last.short_everywhere - short) / self._unit
        return int(self._policy.act(observation, reward, agent=event.port_idx))
