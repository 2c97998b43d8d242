"""Where steps are kept: the batch, the rollout buffer and the replay buffer."""
