"""The other programs, each at its published learning settings."""
