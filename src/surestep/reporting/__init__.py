"""What people see of a run: progress lines, the learning curve and the report."""

from surestep.storage.metrics import Row


class Observer:
    """Hears what the loop has done. Override what is of interest."""

    def on_row(self, row: Row) -> None:
        """After each update."""

    def on_save(self) -> None:
        """After each checkpoint that has rows to show."""
