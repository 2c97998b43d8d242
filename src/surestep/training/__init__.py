"""The one training loop, its checkpoints, and how it stops."""
