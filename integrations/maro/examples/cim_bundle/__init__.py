"""A component bundle for MARO's workflow: a policy for each port, trained by TRPO.

ALGORITHM=ppo or ALGORITHM=ac runs MARO's own trainers on the same networks, at the settings of its
container example. TOPOLOGY names another topology. REWARD=own gives each port only its own reward.
"""

import os

from cim_bundle.bundle import make_bundle

rl_component_bundle = make_bundle(
    os.environ.get("ALGORITHM", "trpo"),
    os.environ.get("TOPOLOGY", "toy.4p_ssdd_l0.0"),
    shares_reward=os.environ.get("REWARD") != "own",
)
