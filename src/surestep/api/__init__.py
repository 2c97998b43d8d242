"""The public functions. They pick the parts from the layers below and put them together."""
