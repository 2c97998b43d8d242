"""The cores and RAM that this process may use, and control over its threads."""

import contextvars
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Result = TypeVar("Result")

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
MAX_THREADS = 8  # each thread holds the activations of one chunk of a batch
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_has_two_cores = contextvars.ContextVar("has_two_cores", default=False)


def usable_cores() -> int:
    """Return the number of cores that the affinity mask and the cgroup quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [_read_limits(folder / "cpu.max") for folder in _own_cgroups()]
    for folder in _own_cgroups("cpu"):
        quotas.append(_read_limits(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"))
    shares = [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return min([cores or 1, *shares])


def usable_memory() -> float:
    """Return the bytes of RAM within the cgroup limit, or infinity if the system does not say."""
    files = [folder / "memory.max" for folder in _own_cgroups()]
    files += [folder / "memory.limit_in_bytes" for folder in _own_cgroups("memory")]
    limits = [math.inf, *_read_limits(*files)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def hidden_busy_seconds() -> float:
    """Return the time so far that looks like waiting to this process, but takes a core.

    That is the CPU time of its descendants, such as a solver, and the time in which they or it
    were ready to run on a busy machine.
    """
    import psutil

    own, seconds = psutil.Process(), 0.0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.children_user + times.children_system
            seconds += 0 if process is own else times.user + times.system
        seconds += sum(_read_limits(Path(f"/proc/{process.pid}/schedstat"))[1:2]) / 1e9
    return seconds


def keep_freed_memory() -> None:
    """Stop glibc from returning an update's arrays to the system, and faulting them in again.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, to at most 32
    MiB. So it is enough to allocate and free one large block.
    """
    bytes(16 * 2**20)


def one_thread_environment() -> dict[str, str]:
    """Return this process's environment variables, with one thread as the default of BLAS.

    If the user has set any of the counts, all stay as they are, because a simulator may need them.
    """
    has_chosen = not os.environ.keys().isdisjoint(THREAD_VARIABLES)
    return dict.fromkeys(() if has_chosen else THREAD_VARIABLES, "1") | dict(os.environ)


@contextmanager
def environ_defaults(defaults: dict[str, str]) -> Iterator[None]:
    """Set the environment variables that are not set yet, and remove them again afterwards."""
    added = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def one_thread() -> Iterator[None]:
    """Run BLAS and torch on one thread, then restore the caller's counts.

    Sums depend on the thread count, and small products are slower on several threads.
    """
    from threadpoolctl import threadpool_limits

    with ExitStack() as restore:
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        restore.enter_context(threadpool_limits(1, user_api="blas"))
        yield


def in_a_thread(job: Callable[[], Result]) -> Callable[[], Result]:
    """Start a job in a new thread, and return a function that waits for the job's result."""
    pool = _new_thread_pool(1)
    future = pool.submit(contextvars.copy_context().run, job)  # with NumPy's error state
    pool.shutdown(wait=False)
    return future.result


def on_all_cores(job: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    """Return `job(item)` for each item, computed on one thread per core, up to MAX_THREADS."""
    with _new_thread_pool(min(usable_cores(), MAX_THREADS)) as pool:
        return list(pool.map(job, items))


def on_two_cores(job: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    """Return `job(item)` for each item, with the later half computed by a second thread.

    That thread is kept between calls, so this pays for jobs of well under a millisecond. A job may
    call this function too, and then does all of that work itself.
    """
    helper, half = _helper_thread(os.getpid()), (len(items) + 1) // 2
    if helper is None or half == len(items) or _has_two_cores.get():
        return list(map(job, items))
    before = _has_two_cores.set(True)
    # The context holds NumPy's error state.
    later = helper.submit(contextvars.copy_context().run, lambda: list(map(job, items[half:])))
    try:
        return [*map(job, items[:half]), *later.result()]
    finally:
        _has_two_cores.reset(before)
        later.exception()  # waits, so that no job outlives a failed call


@cache
def _helper_thread(_process: int) -> "ThreadPoolExecutor | None":
    """Return this process's second thread, if it has a second core. A fork needs its own."""
    return _new_thread_pool(1) if usable_cores() > 1 else None


def cause_of_exit(status: int) -> str:
    """Describe a process's return code, in words such as "was killed by SIGKILL"."""
    if status >= 0:
        return f"exited with status {status}"
    names = {int(number): number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _own_cgroups(controller: str = "") -> list[Path]:
    """Return this process's cgroup and its ancestors, whose limits all apply.

    Version 1 has a tree of cgroups for each `controller`. Version 2 has one, without a name.
    """
    entries = [word.split(":", 2) for word in _read_words(OWN_CGROUP) if word.count(":") > 1]
    paths = [path for _, names, path in entries if controller in names.split(",")]
    own = Path(paths[0].lstrip("/") if paths else "")
    return [CGROUPS / controller / folder for folder in (own, *own.parents)]


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _read_limits(*paths: Path) -> list[int]:
    """Return the numbers in cgroup files, skipping max and -1, which mean "no limit"."""
    return [int(word) for path in paths for word in _read_words(path) if word.isdigit()]


def _new_thread_pool(count: int) -> "ThreadPoolExecutor":
    """Return a pool whose threads take on torch's present thread count.

    MKL and OpenMP keep that count for each thread, so a new thread would not inherit it.
    """
    from concurrent.futures import ThreadPoolExecutor

    if torch := sys.modules.get("torch"):
        return ThreadPoolExecutor(count, "", torch.set_num_threads, (torch.get_num_threads(),))
    return ThreadPoolExecutor(count)
