"""The algorithms that learn from each batch once: TRPO, NPG and PPO."""
