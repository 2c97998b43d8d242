"""What a user sees of a run: the progress display, the learning curve and the report."""

from surestep.storage.run_folder import MetricsRow


class Observer:
    """A listener to the training loop. A subclass overrides the events that it needs."""

    def on_row(self, row: MetricsRow) -> None:
        """Receive the row of metrics that an update has just logged."""

    def on_save(self) -> None:
        """React to a checkpoint. This is called only once there are rows to show."""
