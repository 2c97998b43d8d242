"""Copying a run's metrics to TensorBoard, Weights & Biases or MLflow.

Each tracker reads metrics.jsonl, so it has the rows from before a `resume` too.
"""

import importlib.util
import math
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Literal

from surestep.diagnostics.history import number
from surestep.errors import InputError, log, missing_extra, summary
from surestep.reporting import Observer
from surestep.storage.atomic import write_atomically, writing
from surestep.storage.run_folder import MetricsRow, RunFolder, read_rows
from surestep.util.formatting import as_text

Ending = Literal["FINISHED", "KILLED", "FAILED"]  # as MLflow names them
Point = tuple[int, dict[str, float]]  # the steps of a row, and its numbers by name


def require_tracker(name: str) -> None:
    """Raise an error with the install command if a tracker's package is missing."""
    if not importlib.util.find_spec(name):
        raise missing_extra(f"--{name}", name)


class _MetricsReader:
    """Follows a run's metrics.jsonl as it grows."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._bytes_read = folder, 0

    def new_points(self) -> Iterator[Point]:
        """Yield the rows that the file has gained since the last call."""
        with suppress(FileNotFoundError):  # the next checkpoint finds a folder that has moved
            start, self._bytes_read = self._bytes_read, self._folder.metrics.stat().st_size
            for row in read_rows(self._folder.metrics, start):
                numbers = {key: x for key, x in row.items() if not math.isnan(number(x))}
                steps, prefix = numbers.pop("steps", 0), f"{row.get('policy', '')}/".lstrip("/")
                yield int(steps), {prefix + key: float(x) for key, x in numbers.items()}


class TensorBoardWriter(Observer):
    """Writes to the run's tensorboard/ folder.

    It replaces earlier events, so rows that a resume dropped are dropped here too.
    """

    name = "tensorboard"

    def __init__(self, folder: RunFolder, *_: Any) -> None:
        self._folder = folder
        self._open()
        self.on_row({})

    def on_row(self, row: MetricsRow) -> None:
        if self._path != self._folder.tensorboard or not self._path.exists():  # the folder moved
            self.close()
            self._open()
        with writing(self._path):
            for steps, numbers in self._reader.new_points():
                for key, value in numbers.items():
                    self._writer.add_scalar(key, value, steps)
            self._writer.flush()

    def close(self, ending: Ending = "FINISHED") -> None:
        with writing(self._path), suppress(FileNotFoundError):
            self._writer.close()

    def _open(self) -> None:
        from tensorboard.summary import Writer

        self._path, self._reader = self._folder.tensorboard, _MetricsReader(self._folder)
        with writing(self._path):
            for earlier in self._path.glob("events.out.tfevents.*"):
                with suppress(PermissionError):  # on Windows, a viewer has it open
                    earlier.unlink()
            self._writer = Writer(str(self._path))


class _Service(Observer):
    """A tracker elsewhere, where a resumed run goes on under the same id.

    Once it has started, its failures are warnings, since metrics.jsonl holds everything.
    """

    name: ClassVar[str]

    def __init__(self, folder: RunFolder, project: str, settings: dict[str, Any]) -> None:
        self._folder, self._reader = folder, _MetricsReader(folder)
        self._has_warned, self._sent_steps = False, -1
        self._pending: list[Point] = []
        known = folder.tracker_id(self.name)
        earlier = known.read_text().strip().rpartition(" ") if known.exists() else ("", "", "")
        try:
            run_id = self._start(project, settings, earlier[2] if earlier[0] == project else None)
        except Exception as error:
            raise InputError(f"Cannot start logging to {self.name}: {summary(error)}") from None
        write_atomically(known, f"{project} {run_id}\n".encode())
        self.on_row({})

    def on_row(self, row: MetricsRow) -> None:
        self._pending += [
            point for point in self._reader.new_points() if point[0] > self._sent_steps
        ]
        with self._going_on():
            self._send(is_last=False)

    def close(self, ending: Ending = "FINISHED") -> None:
        with self._going_on():
            self._send(is_last=True)
        with self._going_on():
            self._finish(ending)

    def _start(self, project: str, settings: dict[str, Any], run_id: str | None) -> str:
        """Begin or continue the service's run, set `_sent_steps`, and return that run's id."""
        raise NotImplementedError

    def _send(self, is_last: bool) -> None:
        """Send the pending points, and remove them."""
        raise NotImplementedError

    def _finish(self, ending: Ending) -> None:
        raise NotImplementedError

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(f"Logging to {self.name} failed ({summary(error)}). The run goes on.")


class WeightsAndBiases(_Service):
    """Logs to a project of Weights & Biases, or to the caller's own run if one is open."""

    name = "wandb"

    def _start(self, project: str, settings: dict[str, Any], run_id: str | None) -> str:
        wandb: Any = importlib.import_module("wandb")
        self._is_ours = wandb.run is None
        self._run = wandb.run or wandb.init(
            project=project,
            name=self._folder.metrics.parent.name,
            dir=str(self._folder.metrics.parent),
            id=run_id or uuid.uuid4().hex[:12],
            resume="allow",
        )
        self._run.config.update(settings, allow_val_change=True)
        self._sent_steps = self._run.step - 1
        return self._run.id

    def _send(self, is_last: bool) -> None:
        points, self._pending = self._pending, []
        for steps, numbers in points:
            self._run.log(numbers, step=steps)

    def _finish(self, ending: Ending) -> None:
        if self._is_ours:
            self._run.finish(int(ending != "FINISHED"))


class MLflow(_Service):
    """Logs to an experiment of the MLflow store that MLFLOW_TRACKING_URI names."""

    name = "mlflow"
    SEND_SECONDS = 5.0  # each call waits for the store, so rows are sent together

    def _start(self, project: str, settings: dict[str, Any], run_id: str | None) -> str:
        self._mlflow: Any = importlib.import_module("mlflow")
        self._client, self._sent_at = (client := self._mlflow.MlflowClient()), 0.0
        if run_id:
            with suppress(self._mlflow.MlflowException):  # it is in another store
                client.update_run(run_id, "RUNNING")
                history = client.get_metric_history(run_id, "seconds")
                self._sent_steps = max((each.step for each in history), default=-1)
                self._id = run_id
                client.set_tag(run_id, "resumed_to_steps", settings["steps"])  # a param is final
                return run_id
        found = client.get_experiment_by_name(project)
        experiment = found.experiment_id if found else client.create_experiment(project)
        self._id = client.create_run(experiment, run_name=self._folder.path.name).info.run_id
        params = [self._mlflow.entities.Param(key, as_text(x)[:500]) for key, x in settings.items()]
        client.log_batch(self._id, params=params)
        return self._id

    def _send(self, is_last: bool) -> None:
        if not (is_last or time.monotonic() - self._sent_at > self.SEND_SECONDS):
            return
        self._sent_at, now = time.monotonic(), int(1000 * time.time())
        metrics = [
            self._mlflow.entities.Metric(re.sub(r"[^\w./ -]", "_", key), value, now, steps)
            for steps, numbers in self._pending
            for key, value in numbers.items()
        ]
        self._client.log_batch(self._id, metrics)
        self._pending = []

    def _finish(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, ending)


Tracker = TensorBoardWriter | _Service
# A tracker's `name` is that of its setting, its package and its extra.
TRACKERS: tuple[type[Tracker], ...] = TensorBoardWriter, WeightsAndBiases, MLflow
