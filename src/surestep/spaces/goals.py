"""The goals in the observation of a goal environment, as Gymnasium-Robotics defines one."""

from collections.abc import Callable
from typing import Any

from surestep.spaces.observations import Leaf, ObservationCodec
from surestep.spaces.previous import BEFORE

# An environment's compute_reward(achieved goals, desired goals, infos), on whole batches.
GoalReward = Callable[[Any, Any, Any], Any]
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
NO_GOAL_REWARD = (
    "The observation has goals, but the environment has no compute_reward(achieved, desired, "
    "info), so there is no hindsight replay."
)


def goal_leaves(codec: ObservationCodec) -> tuple[Leaf, list[Leaf]] | None:
    """Return the achieved goal and the desired one, or None if there is no such pair.

    With `see_previous`, an observation holds the desired goal twice.
    """
    achieved, desired = (
        [leaf for leaf in codec.leaves if leaf.path[-1:] == (key,)] for key in (ACHIEVED, DESIRED)
    )
    achieved = [leaf for leaf in achieved if leaf.path[0] != BEFORE]
    if len(achieved) == 1 and desired and all(map(achieved[0].fits, desired)):
        return achieved[0], desired
    return None
