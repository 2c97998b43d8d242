"""The writer of a run's metrics as TensorBoard events."""

import importlib.util
import math
from collections.abc import Iterable

from surestep.diagnostics.history import number
from surestep.errors import missing_extra
from surestep.reporting import Observer
from surestep.storage.atomic import writing
from surestep.storage.run_folder import MetricsRow, RunFolder, read_rows


def require_tensorboard() -> None:
    """Raise an error with the install command if TensorBoard is missing."""
    if not importlib.util.find_spec("tensorboard"):
        raise missing_extra("--tensorboard", "tensorboard")


class TensorBoardWriter(Observer):
    """An observer that copies every number in metrics.jsonl to the run's tensorboard/ folder.

    It replaces earlier events and reads the file from its start, so rows that a resume dropped are
    dropped here too.
    """

    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.summary import Writer

        self._folder, self._bytes_read = folder, 0
        with writing(folder.tensorboard):
            for earlier in folder.tensorboard.glob("events.out.tfevents.*"):
                earlier.unlink()
            self._writer = Writer(str(folder.tensorboard))
        self.on_row({})

    def on_row(self, row: MetricsRow) -> None:
        """Write the rows that metrics.jsonl has gained since the last call."""
        start, self._bytes_read = self._bytes_read, self._folder.metrics.stat().st_size
        self._write(read_rows(self._folder.metrics, start))

    def close(self) -> None:
        with writing(self._folder.tensorboard):
            self._writer.close()

    def _write(self, rows: Iterable[MetricsRow]) -> None:
        with writing(self._folder.tensorboard):
            for row in rows:
                numbers = {key: x for key, x in row.items() if not math.isnan(number(x))}
                steps, prefix = numbers.pop("steps", 0), f"{row.get('policy', '')}/".lstrip("/")
                for key, value in numbers.items():
                    self._writer.add_scalar(prefix + key, float(value), int(steps))
            self._writer.flush()
