"""A process that takes a learner's jobs, where no worker is on the learner's machine."""

from collections.abc import Callable

from surestep.rollout.sampler import Result
from surestep.rollout.shared_memory import SharedBlock
from surestep.rollout.worker_handle import WorkerHandle


class Helper:
    def __init__(self) -> None:
        self._block = SharedBlock()
        self._process = WorkerHandle(range(0), self._block, watched=False)

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        self._process.call("run", job)

        def wait() -> Result:
            try:
                return self._process.reply()
            except Exception:  # the job is pure, so it can be done again
                return job()

        return wait

    def close(self) -> None:
        self._process.kill()
        self._block.close()
