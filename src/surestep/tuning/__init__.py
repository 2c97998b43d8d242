"""Sweeps: which trials to run, where their runs are trained, and how the trials rank."""
