"""A cart-pole that owns its loop (Barto, Sutton and Anderson 1983), with CartPole-v1's numbers.

surestep serve --launch "python3 cartpole.py" --copies 2 --steps 100k
"""

from __future__ import annotations

import math
import os
import random

import surestep_client

GRAVITY, MASS, POLE_MASS, HALF_POLE, FORCE, DT = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE, MAX_STEPS = 2.4, math.radians(12), 500


def advanced(state: list[float], force: float) -> list[float]:
    _, speed, angle, spin = state
    sine, cosine = math.sin(angle), math.cos(angle)
    push = (force + POLE_MASS * HALF_POLE * spin**2 * sine) / MASS
    turn = (GRAVITY * sine - cosine * push) / (HALF_POLE * (4 / 3 - POLE_MASS * cosine**2 / MASS))
    rates = speed, push - POLE_MASS * HALF_POLE * turn * cosine / MASS, spin, turn
    return [state[i] + DT * rate for i, rate in enumerate(rates)]


def main() -> None:
    random.seed(os.environ.get("SURESTEP_SEED"))
    with surestep_client.connect() as server:
        policy = server.declare({"box": 4}, {"discrete": 2})
        while True:
            state, steps, has_fallen = [random.uniform(-0.05, 0.05) for _ in range(4)], 0, False
            while not has_fallen and steps < MAX_STEPS:
                action = policy.act(state, reward=1)  # an episode's first reward is ignored
                state, steps = advanced(state, FORCE if action else -FORCE), steps + 1
                has_fallen = abs(state[0]) > MAX_POSITION or abs(state[2]) > MAX_ANGLE
            policy.end(state, 1, truncated=not has_fallen, report={"distance": abs(state[0])})


if __name__ == "__main__":
    main()
