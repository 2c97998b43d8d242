"""The replay memory, and the episodes on their way into it."""
