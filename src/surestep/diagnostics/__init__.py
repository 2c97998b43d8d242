"""Why a run does not learn, from its metrics."""
