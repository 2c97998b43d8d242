"""What this machine offers: cores, memory and threads."""

import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Result = TypeVar("Result")

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
MAX_THREADS = 8  # each holds a chunk's activations


def usable_cores() -> int:
    """The cores that the affinity mask and the cgroup quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    version_1 = _numbers(CGROUPS / "cpu/cpu.cfs_quota_us", CGROUPS / "cpu/cpu.cfs_period_us")
    quotas = [version_1, *(_numbers(folder / "cpu.max") for folder in _own_cgroups())]
    shares = [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return min([cores or 1, *shares])


def usable_memory() -> float:
    """Bytes of memory within the cgroup limit; infinite where the system does not say."""
    limits = [math.inf, *_numbers(CGROUPS / "memory/memory.limit_in_bytes")]
    limits += [limit for folder in _own_cgroups() for limit in _numbers(folder / "memory.max")]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def _own_cgroups() -> list[Path]:
    """This process's version 2 cgroup and its ancestors: a limit on any of them applies."""
    paths = [word[3:] for word in _words(OWN_CGROUP) if word.startswith("0::")]
    own = Path(paths[0].lstrip("/") if paths else "")
    return [CGROUPS / folder for folder in (own, *own.parents)]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    """The limits in cgroup files, which write "no limit" as max or -1."""
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]


def one_thread_environment() -> dict[str, str]:
    """Variables for one BLAS thread. A simulator keeps the user's own OpenMP count."""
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


def cause_of_exit(status: int) -> str:
    """A process's return code, as the words that follow its name."""
    if status >= 0:
        return f"exited with status {status}"
    names = {int(number): number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _new_threads(count: int) -> "ThreadPoolExecutor":
    """They take on torch's present thread count, which MKL and OpenMP keep for each thread."""
    from concurrent.futures import ThreadPoolExecutor

    if torch := sys.modules.get("torch"):
        return ThreadPoolExecutor(count, "", torch.set_num_threads, (torch.get_num_threads(),))
    return ThreadPoolExecutor(count)


def in_a_thread(job: Callable[[], Result]) -> Callable[[], Result]:
    """Start a job, and return the function that awaits it."""
    pool = _new_threads(1)
    future = pool.submit(job)
    pool.shutdown(wait=False)
    return future.result


def on_all_cores(job: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    with _new_threads(min(usable_cores(), MAX_THREADS)) as pool:
        return list(pool.map(job, items))


def keep_freed_memory() -> None:
    """Stop glibc from returning an update's arrays to the system, and faulting them in again.

    It keeps freed blocks up to the size of the largest that it has seen freed, to 32 MiB.
    """
    bytes(16 * 2**20)
