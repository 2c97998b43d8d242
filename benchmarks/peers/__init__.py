"""The other TRPO programs, each at its published learning settings."""
