"""Frozen settings classes. Flags, settings files and the tables in the docs derive from them."""
