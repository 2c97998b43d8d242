"""Environments in worker processes, which fill one grid in shared memory."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import connection
from typing import Any

import numpy as np

from surestep.data.rollout_buffer import FAILED, GridLayout, RolloutBuffer
from surestep.envs.checkpoint import Position
from surestep.errors import EnvError
from surestep.nets.actor import Actor
from surestep.rollout.copies import MAX_FAILURES_IN_A_ROW, Report, step_number
from surestep.rollout.evaluation import Episode, EvaluationRequest, in_order
from surestep.rollout.grid_sampler import GridSampler
from surestep.rollout.sampler import EnvConfig, Meanwhile, Result, RolloutRequest
from surestep.spaces.actions import ActionCodec
from surestep.util.user_code import pickled
from surestep.workers.handle import WorkerHandle, WorkerLost
from surestep.workers.shared_memory import Region, SharedBlock
from surestep.workers.worker import (
    Question,
    ask_the_parent,
    refuse_inside_a_worker,
    sendable,
)

POLL_SECONDS = 0.05


class ProcessSampler(GridSampler):
    """The calling process only supervises, so no simulator can crash it or hold up a stop."""

    def __init__(
        self, env_config: EnvConfig, workers: int, step_timeout: float | None = None
    ) -> None:
        super().__init__(env_config)
        refuse_inside_a_worker()
        self._pickled_world = sendable(env_config)
        self._step_timeout = step_timeout
        self._block = SharedBlock()
        self._region: Region
        self._actor: Actor  # of the batch or match under way
        self._can_send_actors: bool | None = None
        self._workers: list[WorkerHandle] = []
        try:
            for indices in self._shares(workers):
                self._workers.append(self._launch(indices))
            self._adopt(self._gather("while starting"))
        except BaseException:
            self.close()
            raise

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        if self._step_timeout is not None:  # a job has no pulse, so a hang in it would go unseen
            return job
        worker = self._workers[0]
        worker.call("run", job)

        def wait() -> Result:
            ((_, reply),) = self._replies([worker])
            # The job is pure, so it can be done again. The next batch deals with a lost worker.
            return job() if isinstance(reply, Exception) else reply

        return wait

    def play(self, match: EvaluationRequest) -> list[Episode]:
        match = replace(match, actor=self._for_workers(match.actor))
        for worker, share in zip(self._workers, match.shares(len(self._workers)), strict=True):
            worker.call("play", share)
        return in_order(self._gather("during evaluation"))

    def close(self) -> None:
        for worker in self._workers:
            worker.ask_to_close()
        for worker in self._workers:
            worker.finish_closing()
        self._block.close()

    def _allocate(self, layout: GridLayout) -> RolloutBuffer:
        self._region = self._block.region(layout.size)
        grid = layout.over(self._region.map())
        grid.clear()
        return grid

    def _fill(
        self, grid: RolloutBuffer, order: RolloutRequest, meanwhile: Meanwhile
    ) -> list[Report]:
        order = replace(order, actor=self._for_workers(order.actor))
        for worker in self._workers:
            worker.call("fill", self._region, self._layout, order)
        if meanwhile:
            meanwhile()
        reports: dict[range, Report] = {}
        losses: list[str] = []
        stalls: dict[range, list[int]] = {worker.indices: [] for worker in self._workers}
        waiting = list(self._workers)
        for worker, reply in self._replies(waiting):
            if isinstance(reply, Exception) and not isinstance(reply, WorkerLost):
                raise reply
            if isinstance(reply, Report):
                reports[worker.indices] = reply
                continue
            lines = grid.lines(worker.indices, self.width)
            column = min(int(lines.filled[:, 0].min()), grid.rewards.shape[1] - 1)
            index = worker.indices[int(lines.filled[:, 0].argmin()) // self.width]
            step = step_number(self.env_config, self.width, index, order, column)
            loss = (
                f"The worker of environment {index} of {self.env_config.env_factory.label} {reply}"
            )
            losses.append(f"{loss} at step {step:,}.")
            stalls[worker.indices].append(column)
            if len(losses) > order.restarts_left or _makes_no_headway(stalls[worker.indices]):
                raise EnvError(losses[-1])
            # The episodes under way went with the worker. Those that had ended are in the grid.
            lines.endings[:, column] = FAILED
            lines.filled[:, 0] = column + 1
            successor = self._replace(worker, losses, order.restarts_left)
            left = order.restarts_left - len(losses)
            rest = replace(order, first_column=column + 1, restarts_left=left)
            successor.call("fill", self._region, self._layout, rest)
            waiting.append(successor)
        ordered = [reports[worker.indices] for worker in self._workers]
        ordered[0].failures.extend(losses)
        return ordered

    def _restore(self, positions: list[Position | None], codec: ActionCodec) -> list[str | None]:
        for worker in self._workers:
            worker.call("restore", positions[worker.indices.start : worker.indices.stop], codec)
        return list(itertools.chain(*self._gather("while restoring its episodes")))

    def _for_workers(self, actor: Actor) -> Actor:
        """The actor itself, or one that asks this process at every step."""
        self._actor = actor
        if self._can_send_actors is None:
            self._can_send_actors = not actor.is_central and _pickles(actor)
        return actor if self._can_send_actors else replace(actor, policy_function=ask_the_parent)

    def _answer(self, questions: dict[WorkerHandle, Question]) -> None:
        """All of them from one pass of the network."""
        workers = sorted(questions, key=self._workers.index)
        observations, states = map(np.concatenate, zip(*map(questions.get, workers), strict=True))
        edges = np.cumsum([len(questions[worker].states) for worker in workers])[:-1]
        results = [
            np.split(rows, edges) for rows in self._actor.policy_function(observations, states, 0)
        ]
        for worker, *answer in zip(workers, *results, strict=True):
            worker.send(pickle.dumps(answer))

    def _launch(self, indices: range) -> WorkerHandle:
        worker = WorkerHandle(indices, self._block, watched=self._step_timeout is not None)
        worker.call("open", self._pickled_world, indices, worker.heartbeat_region)
        return worker

    def _replace(self, lost: WorkerHandle, losses: list[str], allowed: int) -> WorkerHandle:
        """A start that fails is one more loss."""
        slot, limit = self._workers.index(lost), min(allowed, len(losses) + MAX_FAILURES_IN_A_ROW)
        while True:
            successor = self._workers[slot] = self._launch(lost.indices)
            try:
                self._gather("while starting again", [successor])
                return successor
            except EnvError as error:
                successor.kill()
                losses.append(str(error))
                if len(losses) > limit:
                    raise

    def _gather(self, when: str, workers: list[WorkerHandle] | None = None) -> list[Any]:
        """Every worker's reply, in order. Raises only once none is left to read."""
        workers = workers or self._workers
        replies = dict(self._replies(list(workers)))
        for reply in map(replies.get, workers):
            if isinstance(reply, WorkerLost):
                raise EnvError(f"A worker for {self.env_config.env_factory.label} {reply} {when}.")
            if isinstance(reply, Exception):
                raise reply
        return [replies[worker] for worker in workers]

    def _replies(self, waiting: list[WorkerHandle]) -> Iterator[tuple[WorkerHandle, Any]]:
        """Each worker's result or exception as it comes. The caller may add to `waiting`."""
        questions: dict[WorkerHandle, Question] = {}
        while waiting or questions:
            if not waiting:
                self._answer(questions)
                waiting.extend(questions)
                questions.clear()
            channels = [worker.channel for worker in waiting if not worker.channel.closed]
            ready = connection.wait(channels, POLL_SECONDS if len(channels) == len(waiting) else 0)
            for worker in list(waiting):
                try:
                    if worker.channel in ready or worker.channel.closed:
                        reply = worker.reply()
                    else:
                        worker.check_alive(self._step_timeout)
                        continue
                except Exception as error:
                    reply = error
                waiting.remove(worker)
                if isinstance(reply, Question):
                    questions[worker] = reply
                else:
                    yield worker, reply


def _pickles(actor: Actor) -> bool:
    try:
        pickled(actor)
    except Exception:
        return False
    return True


def _makes_no_headway(columns: list[int]) -> bool:
    """Whether a worker's successors keep being lost at their very first step."""
    recent = columns[-MAX_FAILURES_IN_A_ROW - 1 :]
    return len(recent) > MAX_FAILURES_IN_A_ROW and recent[-1] - recent[0] < len(recent)
