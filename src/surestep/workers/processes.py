"""Collectors in worker processes, which fill one rollout buffer in shared memory."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import connection
from typing import Any

import numpy as np

from surestep.data.rollout_buffer import FAILED, BufferLayout, RolloutBuffer
from surestep.envs.checkpoint import EnvCheckpoint
from surestep.envs.instances import EnvConfig
from surestep.errors import EnvError, InputError
from surestep.nets.actor import Actor
from surestep.rollout.collector import MAX_FAILURES_IN_A_ROW, RolloutRequest, RolloutResult
from surestep.rollout.evaluation import Episode, EvaluationRequest, in_order
from surestep.rollout.grouped_actor import GroupedActor
from surestep.rollout.sampler import Meanwhile, Result, Sampler
from surestep.spaces.actions import ActionCodec
from surestep.util.user_code import pickled
from surestep.workers.handle import WorkerHandle, WorkerLost, call_of
from surestep.workers.shared_memory import Region, SharedBlock
from surestep.workers.worker import (
    InferenceRequest,
    infer_in_the_parent,
    raise_if_not_made,
    refuse_inside_a_worker,
    sendable,
)

POLL_SECONDS = 0.05


class ProcessSampler(Sampler):
    """Gives each worker process a share of the environments, and one message for each batch.

    The calling process only supervises, so no simulator can crash it or hold up a stop.
    """

    def __init__(self, config: EnvConfig, workers: int, step_timeout: float | None = None) -> None:
        super().__init__(config)
        refuse_inside_a_worker()
        self._pickled_config = sendable(config)
        self._step_timeout = step_timeout
        self._block = SharedBlock()
        self._region: Region
        self._actor: Actor  # of the batch or evaluation under way
        self._can_send_actors: bool | None = None
        self._workers: list[WorkerHandle] = []
        try:
            for indices in self._shares(workers):
                self._workers.append(self._launch(indices))
            self._describe(self._gather("while starting"))
        except BaseException:
            self.close()
            raise

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        if self._step_timeout is not None:  # a job has no heartbeat, so a hang would go unseen
            return job
        worker = self._workers[0]
        worker.call("run", job)

        def wait() -> Result:
            ((_, reply),) = self._replies([worker])
            # The job is pure, so it can be done again. The next batch deals with a lost worker.
            return job() if isinstance(reply, Exception) else reply

        return wait

    def play(self, request: EvaluationRequest) -> list[Episode]:
        request = replace(request, actor=self._for_workers(request.actor))
        for worker, share in zip(self._workers, request.shares(len(self._workers)), strict=True):
            worker.call("play", share)
        return in_order(self._gather("during evaluation"))

    def close(self) -> None:
        for worker in self._workers:
            worker.ask_to_close()
        for worker in self._workers:
            worker.finish_closing()
        self._block.close()

    def _allocate(self, layout: BufferLayout) -> RolloutBuffer:
        self._region = self._block.region(layout.nbytes)
        return layout.allocate(self._region.map())

    def _fill(
        self, buffer: RolloutBuffer, request: RolloutRequest, meanwhile: Meanwhile
    ) -> list[RolloutResult]:
        """Have the workers collect. A lost worker is replaced, and its successor takes over."""
        request = replace(request, actor=self._for_workers(request.actor))
        message = call_of("collect", self._region, self._layout, request)
        for worker in self._workers:
            worker.send(message)
        if meanwhile:
            meanwhile()
        results: dict[range, RolloutResult] = {}
        losses: list[str] = []
        lost_at: dict[range, list[int]] = {worker.indices: [] for worker in self._workers}
        waiting = list(self._workers)
        for worker, reply in self._replies(waiting):
            if isinstance(reply, RolloutResult):
                results[worker.indices] = reply
                continue
            if not isinstance(reply, WorkerLost):
                raise reply
            rows = buffer.of_envs(worker.indices, self.rows_per_env)
            t = min(int(rows.progress.min()), buffer.steps - 1)
            index = worker.indices[int(rows.progress.argmin()) // self.rows_per_env]
            step = request.step_number(t, index, self.config.envs, self.rows_per_env)
            who = f"The worker of environment {index} of {self.config.label}"
            losses.append(f"{who} {reply} at step {step:,}.")
            lost_at[worker.indices].append(t)
            if len(losses) > request.restarts_left or _makes_no_headway(lost_at[worker.indices]):
                raise EnvError(losses[-1])
            # The episodes under way went with the worker. Those that had ended are in the buffer.
            rows.endings[:, t], rows.progress[:] = FAILED, t + 1
            successor = self._replace(worker, losses, request.restarts_left)
            rest = replace(
                request, first_t=t + 1, restarts_left=request.restarts_left - len(losses)
            )
            successor.call("collect", self._region, self._layout, rest)
            waiting.append(successor)
        ordered = [results[worker.indices] for worker in self._workers]
        ordered[0].failures.extend(losses)
        return ordered

    def _restore(
        self, checkpoints: list[EnvCheckpoint | None], codec: ActionCodec
    ) -> list[str | None]:
        for worker in self._workers:
            worker.call("restore", checkpoints[worker.indices.start : worker.indices.stop], codec)
        return list(itertools.chain(*self._gather("while restoring its episodes")))

    def _for_workers(self, actor: Actor) -> Actor:
        """Return the actor itself, or if it cannot be sent, one that asks this process."""
        self._actor = actor
        if self._can_send_actors is None:
            self._can_send_actors = not actor.is_central and _can_be_pickled(actor)
        if isinstance(actor, GroupedActor) and not self._can_send_actors:
            raise InputError("The networks cannot be sent to worker processes. Use one worker.")
        return (
            actor if self._can_send_actors else replace(actor, policy_function=infer_in_the_parent)
        )

    def _infer(self, requests: dict[WorkerHandle, InferenceRequest]) -> None:
        """Answer every worker's request from one pass of the network."""
        workers = sorted(requests, key=self._workers.index)
        observations, states = map(np.concatenate, zip(*map(requests.get, workers), strict=True))
        edges = np.cumsum([len(requests[worker].states) for worker in workers])[:-1]
        outputs = self._actor.policy_function(observations, states, 0)
        shares = [np.split(rows, edges) for rows in outputs]
        for worker, *answer in zip(workers, *shares, strict=True):
            worker.send(pickle.dumps(answer))

    def _launch(self, indices: range) -> WorkerHandle:
        worker = WorkerHandle(indices, self._block, watched=self._step_timeout is not None)
        worker.call("open", self._pickled_config, indices, worker.heartbeat_region)
        return worker

    def _replace(self, lost: WorkerHandle, losses: list[str], allowed: int) -> WorkerHandle:
        """Start a successor for a lost worker. A start that fails is added to `losses`."""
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
        """Return every worker's reply, in order. An error is raised once all replies are read."""
        workers = workers or self._workers
        replies = dict(self._replies(list(workers)))
        raise_if_not_made([replies[worker] for worker in workers])
        for reply in map(replies.get, workers):
            if isinstance(reply, WorkerLost):
                raise EnvError(f"A worker for {self.config.label} {reply} {when}.")
            if isinstance(reply, Exception):
                raise reply
        return [replies[worker] for worker in workers]

    def _replies(self, waiting: list[WorkerHandle]) -> Iterator[tuple[WorkerHandle, Any]]:
        """Yield each worker's result or exception as it comes. The caller may add to `waiting`."""
        requests: dict[WorkerHandle, InferenceRequest] = {}
        while waiting or requests:
            if not waiting:
                self._infer(requests)
                waiting.extend(requests)
                requests.clear()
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
                if isinstance(reply, InferenceRequest):
                    requests[worker] = reply
                else:
                    yield worker, reply


def _can_be_pickled(actor: Actor) -> bool:
    try:
        pickled(actor)
    except Exception:
        return False
    return True


def _makes_no_headway(lost_at: list[int]) -> bool:
    """Return whether a worker's successors keep being lost at their very first time step."""
    recent = lost_at[-MAX_FAILURES_IN_A_ROW - 1 :]
    return len(recent) > MAX_FAILURES_IN_A_ROW and recent[-1] - recent[0] < len(recent)
