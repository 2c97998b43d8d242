"""Collectors in Ray actors. Ray places them, starts lost ones anew, and retries their calls.

The cluster is joined for the length of a run, and this process is left as it was found.
"""

import importlib.util
import itertools
import re
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from surestep import __version__
from surestep.data.rollout_buffer import RolloutBuffer
from surestep.envs.checkpoint import EnvCheckpoint
from surestep.envs.instances import EnvConfig
from surestep.errors import EnvError, InputError, NotMade, brief, log, missing_extra, summary
from surestep.rollout.collector import MAX_FAILURES_IN_A_ROW, RolloutRequest, RolloutResult
from surestep.rollout.evaluation import Episode, EvaluationRequest, in_order
from surestep.rollout.sampler import Meanwhile, Result, Sampler, fitting_workers
from surestep.settings.run import Operation
from surestep.spaces.actions import ActionCodec
from surestep.util.machine import environ_defaults, usable_cores
from surestep.util.user_code import CodeBundle
from surestep.workers.handle import SECONDS_TO_CLOSE, SECONDS_TO_REACT, JobWorker
from surestep.workers.worker import Unsendable, raise_if_not_made, refuse_inside_a_worker, sendable

# Not 0, which would also put workers on a head node that offers no CPU.
TOKEN_CPUS = 0.01
SLOW_START_SECONDS = 30.0


class RaySampler(Sampler):
    """Gives each Ray actor a share of the environments, and copies their buffers into one."""

    def __init__(self, config: EnvConfig, operation: Operation) -> None:
        super().__init__(config)
        refuse_inside_a_worker()
        self._operation, self._stack = operation, ExitStack()
        self._actors: list[Any] = []
        self._pending: list[futures.Future[Any]] = []
        self._incarnations: dict[int, str] = {}
        self._losses = 0
        self._helper: JobWorker | None = None
        self._board: Any = None
        self._board_name = f"surestep-{uuid.uuid4().hex}"
        self._under_way: tuple[int, float] | None = None  # the steps before it, and its start
        try:
            self._start(sendable(config))
        except BaseException:
            self.close()
            raise

    def steps_in_flight(self) -> int:
        from surestep.workers.ray_worker import BOARD_SECONDS, ProgressBoard

        batch = self._under_way
        if batch is None or time.monotonic() - batch[1] < BOARD_SECONDS:
            return 0
        with suppress(self._ray.exceptions.RayError):
            options = {"name": self._board_name, "num_cpus": 0, "max_restarts": -1}
            self._board = self._board or self._ray.remote(**options)(ProgressBoard).remote()
            return int(self._ray.get(self._board.total.remote(batch[0]), timeout=0.2))
        return 0

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Run the job in a process on this machine, where the job's data is."""
        if usable_cores() == 1:
            return job
        if self._helper is None:
            self._helper = JobWorker()
            self._stack.callback(self._helper.close)
        return self._helper.submit(job)

    def play(self, request: EvaluationRequest) -> list[Episode]:
        self._call("play", [_with_policy(each) for each in request.shares(len(self._actors))])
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

    def _start(self, pickled_config: bytes) -> None:
        """Join the cluster, start the actors, and wait until they have made their environments."""
        config, operation = self.config, self._operation
        self._ray = ray = self._stack.enter_context(joined(operation.cluster or "auto"))
        from surestep.workers.ray_worker import RayWorker, Setup  # it imports Ray

        cores = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        cpus = TOKEN_CPUS if operation.ray_cpus is None else operation.ray_cpus
        fitting = fitting_workers(config.envs, max(int(cores / max(cpus, 1)), 1))
        self._indices = self._shares(min(operation.workers or fitting, config.envs))
        factories = *config.factory.members, config.factory, config.eval_factory or config.factory
        code_bundle = CodeBundle.of(
            [name for each in factories for name in (each.settings.env, *each.settings.wrappers)]
        )
        setup = Setup(
            __version__, code_bundle, pickled_config, operation.step_timeout, self._board_name
        )
        self._setup = [ray.put(setup)]
        recovery = {"max_restarts": -1, "max_task_retries": MAX_FAILURES_IN_A_ROW}
        try:
            kind = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD", **recovery)(RayWorker)
            self._actors = [kind.remote(indices) for indices in self._indices]
        except ValueError as error:
            raise InputError(f"Ray refuses ray_cpus = {cpus:g}: {error}") from None
        self._call("describe", [sendable(())] * len(self._actors))
        if futures.wait(self._pending, SLOW_START_SECONDS).not_done:
            log.warning(
                f"Still waiting for {len(self._actors)} Ray workers, with {cpus:g} CPUs each, to "
                f"start. The cluster has {ray.cluster_resources().get('CPU', 0):g} CPUs."
            )
        self._describe(self._gather("while starting"))

    def _fill(
        self, buffer: RolloutBuffer, request: RolloutRequest, meanwhile: Meanwhile
    ) -> list[RolloutResult]:
        once = self._ray.put(_with_policy(buffer.steps, request))
        self._call("collect_packed", [once] * len(self._actors))
        self._under_way = request.steps_before, time.monotonic()
        try:
            if meanwhile:
                meanwhile()
            replies = self._gather(f"after step {request.steps_before:,}")
        finally:
            self._under_way = None
        for indices, (arrays, _) in zip(self._indices, replies, strict=True):
            buffer.of_envs(indices, self.rows_per_env).unpack(arrays)
        return [result for _, result in replies]

    def _restore(
        self, checkpoints: list[EnvCheckpoint | None], codec: ActionCodec
    ) -> list[str | None]:
        self._call(
            "restore", [sendable((checkpoints[i.start : i.stop], codec)) for i in self._indices]
        )
        return list(itertools.chain(*self._gather("while restoring its episodes")))

    def _call(self, method: str, arguments: list[Any]) -> None:
        # Python's own futures, since a signal's handler cannot raise from within Ray's waits.
        pairs = zip(self._actors, arguments, strict=True)
        self._pending = [
            actor.call.remote(self._setup, method, own).future() for actor, own in pairs
        ]

    def _gather(self, when: str) -> list[Any]:
        """Return every actor's result of the last call, and note any actor that Ray replaced."""
        slots, results = {future: slot for slot, future in enumerate(self._pending)}, {}
        unmade: dict[int, NotMade] = {}
        for future in futures.as_completed(slots):
            slot = slots[future]
            try:
                incarnation, reply = future.result()
            except self._ray.exceptions.RayError as lost:
                reason = summary(lost)[:2000]
                raise EnvError(f"{self._name(slot)} failed for good {when}. {reason}") from None
            try:
                results[slot] = reply.opened()
            except NotMade as error:
                unmade[slot] = error
            if self._incarnations.setdefault(slot, incarnation) != incarnation:
                self._incarnations[slot] = incarnation
                self._note_loss(slot, when)
        raise_if_not_made([(results | unmade)[slot] for slot in sorted(slots.values())])
        return [results[slot] for slot in sorted(results)]

    def _note_loss(self, slot: int, when: str) -> None:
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
        self.forget_episodes(self._indices[slot])

    def _name(self, slot: int) -> str:
        first, last = self._indices[slot][0], self._indices[slot][-1]
        which = f"environment {first}" if first == last else f"environments {first} to {last}"
        return f"The Ray worker of {which} of {self.config.label}"


def _with_policy(*arguments: Any) -> bytes:
    """Pickle a call's arguments, among which is an actor."""
    try:
        return sendable(arguments)
    except Unsendable as error:
        raise InputError(f"The network cannot be sent to Ray's workers ({error}).") from None


SECONDS_TO_CONNECT = 10.0
_HOST_AND_PORT = re.compile(r"(?:ray://)?\[?([^/\s]+?)\]?:([0-9]{1,5})")
# Environment variables for a cluster that surestep starts. Without the second one, Ray listens on
# every interface, and asks the system for the route to a public address.
_OPEN_TO_OTHERS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_LOCAL_ENVIRON = {"RAY_USAGE_STATS_ENABLED": "0", _OPEN_TO_OTHERS: "0"}


@contextmanager
def joined(address: str) -> Iterator[Any]:
    """Connect to a Ray cluster, yield the module `ray`, and disconnect afterwards.

    `address` is HOST:PORT, "auto" for a cluster that Ray finds, or "local" to start one here. If
    the caller has already connected to Ray, that connection is used and left open.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    if not importlib.util.find_spec("ray"):
        raise missing_extra("--ray", "ray")
    if address not in ("auto", "local"):
        _check_reachable(address)
    with ExitStack() as stack:
        stack.enter_context(environ_defaults(_LOCAL_ENVIRON if address == "local" else {}))
        import ray

        if address == "local":
            # Ray reads the variable as it is imported, which the user may have done already.
            constants = importlib.import_module("ray._private.ray_constants")
            stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
            vars(constants)["ENABLE_RAY_CLUSTER"] = constants.env_bool(_OPEN_TO_OTHERS, False)
        stack.callback(ray.shutdown)
        _connect(ray, address)
        yield ray


def _connect(ray: Any, address: str) -> None:
    """Call `ray.init`, and keep this process's SIGTERM handler, which Ray would replace."""
    handler = signal.getsignal(signal.SIGTERM)
    options = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level="ERROR", **options)
    except Exception as error:
        raise InputError(
            f"Cannot join the Ray cluster {address} ({summary(error)[:500]})\n"
            "Start one by `ray start --head`, or pass --ray local."
        ) from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's own handler would exit without saving


def _check_reachable(address: str) -> None:
    """Raise InputError if nothing listens at HOST:PORT, where Ray would retry for many minutes."""
    parts = _HOST_AND_PORT.fullmatch(address)
    if not parts or int(parts[2]) > 65_535:
        raise InputError(f"ray must be HOST:PORT, auto, local or off; got {brief(address)}.")
    try:
        socket.create_connection((parts[1], int(parts[2])), SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Pass its current address as --ray, "
            "or --ray off for this machine's own workers."
        ) from None
