"""Simulators that own their loop, and call us over a socket."""
