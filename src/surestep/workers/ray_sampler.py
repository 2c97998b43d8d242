"""Environments in Ray actors. Ray places them, starts lost ones anew, and retries their calls."""

import itertools
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack, suppress
from typing import Any

from surestep import __version__
from surestep.data.rollout_buffer import RolloutBuffer
from surestep.envs.checkpoint import Position
from surestep.errors import EnvError, InputError, log, summary
from surestep.rollout.copies import MAX_FAILURES_IN_A_ROW, Report
from surestep.rollout.evaluation import Episode, EvaluationRequest, in_order
from surestep.rollout.grid_sampler import GridSampler, fitting_workers
from surestep.rollout.sampler import EnvConfig, Meanwhile, Result, RolloutRequest
from surestep.settings.run import Operation
from surestep.spaces.actions import ActionCodec
from surestep.util.machine import usable_cores
from surestep.util.user_code import CodeBundle
from surestep.workers.handle import SECONDS_TO_CLOSE, SECONDS_TO_REACT, Helper
from surestep.workers.ray_cluster import joined
from surestep.workers.worker import Unsendable, refuse_inside_a_worker, sendable

# Not 0, which would also put workers on a head node that offers no CPU.
TOKEN_CPUS = 0.01
SLOW_START_SECONDS = 30.0


class RaySampler(GridSampler):
    def __init__(self, env_config: EnvConfig, operation: Operation) -> None:
        super().__init__(env_config)
        refuse_inside_a_worker()
        self._operation, self._stack = operation, ExitStack()
        self._actors: list[Any] = []
        self._pending: list[futures.Future[Any]] = []
        self._lives: dict[int, str] = {}
        self._losses = 0
        self._helper: Helper | None = None
        self._board: Any = None
        self._board_name = f"surestep-{uuid.uuid4().hex}"
        self._under_way: tuple[int, float] | None = None  # the steps before it, and its start
        try:
            self._start(sendable(env_config))
        except BaseException:
            self.close()
            raise

    def steps_in_flight(self) -> int:
        from surestep.workers.ray_worker import BOARD_SECONDS, Board

        batch = self._under_way
        if batch is None or time.monotonic() - batch[1] < BOARD_SECONDS:
            return 0
        with suppress(self._ray.exceptions.RayError):
            options = {"name": self._board_name, "num_cpus": 0, "max_restarts": -1}
            self._board = self._board or self._ray.remote(**options)(Board).remote()
            return int(self._ray.get(self._board.total.remote(batch[0]), timeout=0.2))
        return 0

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """On this machine: the job's data is here."""
        if usable_cores() == 1:
            return job
        if self._helper is None:
            self._helper = Helper()
            self._stack.callback(self._helper.close)
        return self._helper.submit(job)

    def play(self, match: EvaluationRequest) -> list[Episode]:
        self._call("play", [_with_policy(each) for each in match.shares(len(self._actors))])
        return in_order(self._gather("during evaluation"))

    def close(self) -> None:
        with self._stack:
            actors, self._actors = self._actors, []
            is_idle = all(future.done() for future in self._pending)
            try:
                closings = [actor.close.options(max_task_retries=0).remote() for actor in actors]
                patience = SECONDS_TO_CLOSE if is_idle else SECONDS_TO_REACT
                futures.wait([each.future() for each in closings], patience)
            finally:
                for actor in filter(None, (*actors, self._board)):
                    self._ray.kill(actor)

    def _start(self, pickled_world: bytes) -> None:
        env_config, operation = self.env_config, self._operation
        self._ray = ray = self._stack.enter_context(joined(operation.cluster or "auto"))
        from surestep.workers.ray_worker import RayWorker, Setup  # it imports Ray

        cores = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        cpus = TOKEN_CPUS if operation.ray_cpus is None else operation.ray_cpus
        fitting = fitting_workers(env_config.envs, max(int(cores / max(cpus, 1)), 1))
        self._indices = self._shares(min(operation.workers or fitting, env_config.envs))
        code_bundle = CodeBundle.of(
            [env_config.env_factory.settings.env, *env_config.env_factory.settings.wrappers]
        )
        setup = Setup(
            __version__, code_bundle, pickled_world, operation.step_timeout, self._board_name
        )
        self._setup = [ray.put(setup)]
        recovery = {"max_restarts": -1, "max_task_retries": MAX_FAILURES_IN_A_ROW}
        try:
            kind = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD", **recovery)(RayWorker)
            self._actors = [kind.remote(indices) for indices in self._indices]
        except ValueError as error:
            raise InputError(f"Ray refuses ray_cpus = {cpus:g}: {error}") from None
        self._call("opening", [sendable(())] * len(self._actors))
        if futures.wait(self._pending, SLOW_START_SECONDS).not_done:
            log.warning(
                f"Still waiting for {len(self._actors)} Ray workers, with {cpus:g} CPUs each, to "
                f"start. The cluster has {ray.cluster_resources().get('CPU', 0):g} CPUs."
            )
        self._adopt(self._gather("while starting"))

    def _fill(
        self, grid: RolloutBuffer, order: RolloutRequest, meanwhile: Meanwhile
    ) -> list[Report]:
        once = self._ray.put(_with_policy(grid.rewards.shape[1], order))
        self._call("collect", [once] * len(self._actors))
        self._under_way = order.steps_before, time.monotonic()
        try:
            if meanwhile:
                meanwhile()
            replies = self._gather(f"after step {order.steps_before:,}")
        finally:
            self._under_way = None
        for indices, (arrays, _) in zip(self._indices, replies, strict=True):
            grid.lines(indices, self.width).unpack(arrays)
        return [report for _, report in replies]

    def _restore(self, positions: list[Position | None], codec: ActionCodec) -> list[str | None]:
        self._call(
            "restore", [sendable((positions[i.start : i.stop], codec)) for i in self._indices]
        )
        return list(itertools.chain(*self._gather("while restoring its episodes")))

    def _call(self, method: str, arguments: list[Any]) -> None:
        # Python's own futures, since a signal's handler cannot raise from within Ray's waits.
        pairs = zip(self._actors, arguments, strict=True)
        self._pending = [
            actor.call.remote(self._setup, method, own).future() for actor, own in pairs
        ]

    def _gather(self, when: str) -> list[Any]:
        slots, results = {future: slot for slot, future in enumerate(self._pending)}, {}
        for future in futures.as_completed(slots):
            slot = slots[future]
            try:
                life, results[slot], error = future.result()
            except self._ray.exceptions.RayError as lost:
                reason = summary(lost)[:2000]
                raise EnvError(f"{self._name(slot)} failed for good {when}. {reason}") from None
            if error:
                raise error
            if self._lives.setdefault(slot, life) != life:
                self._lives[slot] = life
                self._go_on_without_episodes(slot, when)
        return [results[slot] for slot in sorted(results)]

    def _go_on_without_episodes(self, slot: int, when: str) -> None:
        self._losses += 1
        if self._losses > (allowed := self._operation.max_env_restarts):
            raise EnvError(
                f"{self._name(slot)} was lost {when}. That makes more losses than "
                f"--max-env-restarts ({allowed})."
            )
        log.warning(
            f"{self._name(slot)} was lost {when}, and Ray has replaced it. Its episodes count as "
            "truncated, and fresh ones start."
        )
        for line in range(len(self._positions)):
            if line // self.width in self._indices[slot]:
                self._positions[line] = None

    def _name(self, slot: int) -> str:
        first, last = self._indices[slot][0], self._indices[slot][-1]
        which = f"environment {first}" if first == last else f"environments {first} to {last}"
        return f"The Ray worker of {which} of {self.env_config.env_factory.label}"


def _with_policy(*arguments: Any) -> bytes:
    try:
        return sendable(arguments)
    except Unsendable as error:
        raise InputError(f"The network cannot be sent to Ray's workers ({error}).") from None
