"""Soft TRPO and SAC: one critic and one objective, and two ways to move the policy."""
