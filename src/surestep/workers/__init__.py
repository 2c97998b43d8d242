"""Placing a run's collectors: in the calling process, in worker processes, or on a Ray cluster."""
