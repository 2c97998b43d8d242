"""A policy alone, for places without surestep."""
