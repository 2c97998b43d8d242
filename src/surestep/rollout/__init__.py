"""Running a policy in environments. Nothing here imports torch."""
