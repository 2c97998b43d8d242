"""Placing the collector in worker processes or on a Ray cluster."""
