"""The cores and RAM that this process may use, and control over its threads."""

import contextvars
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Result = TypeVar("Result")

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
MAX_THREADS = 8  # each thread holds the activations of one chunk of a batch
_has_two_cores = contextvars.ContextVar("has_two_cores", default=False)


def usable_cores() -> int:
    """Return the number of cores that the affinity mask and the cgroup quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    version_1 = _read_limits(CGROUPS / "cpu/cpu.cfs_quota_us", CGROUPS / "cpu/cpu.cfs_period_us")
    quotas = [version_1, *(_read_limits(folder / "cpu.max") for folder in _own_cgroups())]
    shares = [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return min([cores or 1, *shares])


def usable_memory() -> float:
    """Return the bytes of RAM within the cgroup limit, or infinity if the system does not say."""
    limits = [math.inf, *_read_limits(CGROUPS / "memory/memory.limit_in_bytes")]
    limits += [limit for folder in _own_cgroups() for limit in _read_limits(folder / "memory.max")]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def keep_freed_memory() -> None:
    """Stop glibc from returning an update's arrays to the system, and faulting them in again.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, to at most 32
    MiB. So it is enough to allocate and free one large block.
    """
    bytes(16 * 2**20)


def one_thread_environment() -> dict[str, str]:
    """Return this process's environment variables, changed to give BLAS one thread.

    If the user has set OMP_NUM_THREADS, it is kept, because a simulator may need it.
    """
    blas = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
    return {"OMP_NUM_THREADS": "1", **os.environ, **dict.fromkeys(blas, "1")}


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


def _own_cgroups() -> list[Path]:
    """Return this process's version 2 cgroup and its ancestors, whose limits all apply."""
    paths = [word[3:] for word in _read_words(OWN_CGROUP) if word.startswith("0::")]
    own = Path(paths[0].lstrip("/") if paths else "")
    return [CGROUPS / folder for folder in (own, *own.parents)]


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
