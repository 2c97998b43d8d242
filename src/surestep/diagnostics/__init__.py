"""The table of metrics, their history in a run, and rules that say why a run does not learn."""
