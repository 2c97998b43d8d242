"""Pure functions. Those that run during an update take NumPy arrays or torch tensors alike."""
