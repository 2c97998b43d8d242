"""The simulator's process, the ways in which a run may be ended, and unlike file systems."""

import errno
import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import surestep as ss
from surestep.nets.torch.network import without_tf32
from surestep.storage import atomic, lock
from surestep.util import machine
from tests.helpers import TINY, rows_in, run, run_python, start, train, wait_for_rows, weights

SHORT = {"steps": 128, "envs": 2, "batch_size": 32}
FLAGS = "--envs", 2, "--batch-size", 32, "--out", "run"
SIMULATOR = """import ctypes, json, multiprocessing, os, sys, time
import gymnasium as gym

def square(x):
    return x * x

class Sim(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.age = 0
        {in_init}

    def step(self, action):
        self.age += 1
        if self.age == 40 and os.path.exists("fail"):
            {in_step}
        return super().step(action)
"""


def write_simulator(in_init="", in_step="pass"):
    Path("sim.py").write_text(SIMULATOR.format(in_init=in_init, in_step=in_step))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("end", ["ctypes.CDLL(None).exit(0)", "os._exit(0)", "ctypes.string_at(0)"])
def test_a_simulator_that_ends_its_process_fails_the_command_and_the_run_resumes(end, workers):
    write_simulator(in_step=end)
    undisturbed = train("sim.py:Sim", **SHORT)
    Path("fail").touch()
    ended = run("train", "sim.py:Sim", *FLAGS, "--steps", 128, "--workers", workers)
    is_crash = "string_at" in end and workers == 1
    assert ended.returncode == (-signal.SIGSEGV if is_crash else 1)
    assert ("Segmentation fault" if is_crash else "surestep: ") in ended.stderr
    assert ss.Agent.load("run").steps == (0 if is_crash else 64)
    Path("fail").unlink()
    assert weights(ss.resume("run", workers=1, quiet=True)) == weights(undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["ctypes.CDLL(None).quick_exit(0)", "os._exit(256)"])
def test_rarer_exits_are_no_success_either(end):
    write_simulator(in_step=end)
    Path("fail").touch()
    assert run("train", "sim.py:Sim", *FLAGS, "--steps", 128, "--workers", 1).returncode == 1


@pytest.mark.slow
def test_a_script_may_end_while_a_daemon_thread_trains():
    script = """import threading, surestep as ss
began = threading.Event()
def hold(*_):
    began.set(), threading.Event().wait()
settings = dict(env="CartPole-v1", workers=1, quiet=True, callback=hold)
threading.Thread(target=ss.train, kwargs=settings, daemon=True).start()
began.wait()"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.slow
def test_fortrans_stop_fails_a_script_and_its_files_are_still_written():
    if not shutil.which("gfortran") and "CI" not in os.environ:
        pytest.skip("needs gfortran")
    source = "subroutine solve() bind(c)\nopen(9, file='last.txt')\nwrite(9, *) 7\nstop\nend\n"
    Path("solver.f90").write_text(source)
    subprocess.run(["gfortran", "-shared", "-fPIC", "solver.f90", "-o", "solver.so"], check=True)
    write_simulator("self.solver = ctypes.CDLL('./solver.so')", "self.solver.solve()")
    Path("fail").touch()
    script = f"import surestep as ss; ss.train('sim.py:Sim', workers=1, out='run', **{SHORT})"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 1
    assert "Fortran's STOP" in ended.stderr
    assert Path("last.txt").read_text().split() == ["7"]


def test_an_exit_in_a_network_of_ones_own_is_no_success(cli):
    Path("net.py").write_text(
        "import sys, torch\nclass Net(torch.nn.Linear):\n"
        "    def __init__(self, space): super().__init__(3, 2)\n"
        "    def forward(self, x): return sys.exit(0) if len(x) == 32 else super().forward(x)\n"
    )
    status, _, errors = cli(
        "train", "Pendulum-v1", *FLAGS, "--workers", 1, "--network", "net.py:Net"
    )
    assert status == 1
    assert "called sys.exit(0)" in errors


@pytest.mark.slow
@pytest.mark.parametrize(("name", "workers"), [("SIGHUP", 2), ("SIGUSR1", 2), ("SIGUSR1", 1)])
def test_a_schedulers_signal_to_every_process_saves_the_run(name, workers):
    import psutil

    with start("train", "Pendulum-v1", *FLAGS, "--workers", workers) as process:
        wait_for_rows("run", 3)
        for each in (*psutil.Process(process.pid).children(), process):
            each.send_signal(getattr(signal, name))
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 130
    assert f"Stopped by {name}" in output
    assert ss.Agent.load("run").steps == rows_in("run")[-1]["steps"]


@pytest.mark.slow
def test_a_closed_terminal_saves_the_run():
    near, far = pty.openpty()
    with start("train", "Pendulum-v1", *FLAGS, "--workers", 1, stdout=far, stderr=far) as process:
        wait_for_rows("run", 3)
        os.close(near), os.close(far)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 130
    assert ss.Agent.load("run").steps == rows_in("run")[-1]["steps"]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGTERM"])
def test_a_users_own_signal_handler_is_still_called(name):
    number, calls = getattr(signal, name), []
    before = signal.signal(number, lambda *_: calls.append(name))
    try:
        steps = train("Pendulum-v1", callback=lambda *_: signal.raise_signal(number), **SHORT).steps
    except ss.Interrupted as interruption:
        steps = interruption.agent.steps
    finally:
        signal.signal(number, before)
    assert (steps, len(calls)) == ((32, 1) if name == "SIGTERM" else (128, 4))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("as_script", [False, True])
def test_a_simulator_may_fork_and_spawn_and_sees_the_users_variables(workers, as_script):
    write_simulator(
        """child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start(), child.terminate(), child.join()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen = child.exitcode, pool.apply(square, (3,)), os.environ["MKL_NUM_THREADS"]
        seen += os.environ.get("OMP_NUM_THREADS"), sys.argv[-1]
        json.dump(seen, open(f"seen-{os.getpid()}.json", "w"))"""
    )
    with open("sim.py", "a") as script:
        script.write("if __name__ == '__main__':\n    import surestep\n")
        script.write(f"    surestep.train(Sim, workers={workers}, **{SHORT})\n")
    command = ["-m", "surestep", "train", "sim.py:Sim", "--workers", workers, "--steps", 64, *FLAGS]
    variables = {key: os.environ[key] for key in os.environ if not key.endswith("_THREADS")}
    words = [sys.executable, *map(str, ["sim.py", "run"] if as_script else command)]
    subprocess.run(words, env=variables | {"MKL_NUM_THREADS": "8"}, check=True, timeout=120)
    seen = [json.loads(path.read_text()) for path in Path().glob("seen-*")]
    assert seen == [[-signal.SIGTERM, 9, "8", None, "run"]] * workers


@pytest.mark.slow
def test_a_launched_simulator_gets_the_variables_as_they_were():
    variables = {key: os.environ[key] for key in os.environ if not key.endswith("_THREADS")}
    launch = f"sh -c 'env > {Path('seen').absolute()}; exit 1'"
    run("serve", "--launch", launch, "--on-env-error", "stop", env=variables)
    assert "SURESTEP_ADDRESS" in Path("seen").read_text()
    assert "_THREADS" not in Path("seen").read_text()


def test_a_file_imports_its_neighbour_before_an_installed_module_of_that_name(monkeypatch):
    monkeypatch.delitem(sys.modules, "this", raising=False)
    Path("case").mkdir()
    Path("case/this.py").write_text("NAME = 'Pendulum-v1'")
    Path("case/sim.py").write_text(
        "import gymnasium, this\nmake = lambda: gymnasium.make(this.NAME)"
    )
    assert ss.make_env("case/sim.py:make").spec.id == "Pendulum-v1"
    del sys.modules["this"]


@pytest.mark.slow
def test_too_few_file_descriptors_get_a_message():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    ended = run("train", "CartPole-v1", "--workers", 16, preexec_fn=limit)
    assert ended.returncode == 1
    assert ended.stderr.endswith("Raise `ulimit -n`, or lower --workers.\n")
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize("algo", ["trpo", "vracer"])
@pytest.mark.parametrize("fate", ["renamed", "deleted", "replaced"])
def test_a_run_whose_folder_goes_ends_with_a_whole_one(fate, algo, said):
    settings = SHORT if algo == "trpo" else TINY | {"steps": 1300, "fast": False, "batch_size": 4}
    is_due = [True]

    def remove(*_):
        if is_due and is_due.pop():
            os.rename("run", "moved") if fate == "renamed" else shutil.rmtree("run")
            if fate == "replaced":
                train("CartPole-v1", out="run", **SHORT)

    agent = train("Pendulum-v1", algo, out="run", callback=remove, checkpoint_steps=32, **settings)
    folder = {"renamed": "moved", "deleted": "run", "replaced": "run-2"}[fate]
    assert folder in said()
    assert len(rows_in(folder)) == agent.learner.updates
    assert weights(ss.resume(folder)) == weights(ss.Agent.load(folder)) == weights(agent)
    assert Path("run").exists() == (fate != "renamed")
    if fate == "replaced":
        assert ss.Agent.load("run").env_settings.env == "CartPole-v1"


@pytest.mark.parametrize(
    ("name", "refusals"), [("curve.png", 999), ("agent.zip", 8), ("agent.zip", 2)]
)
def test_a_file_that_a_viewer_holds_does_not_end_the_run(name, refusals, monkeypatch, said):
    replace, left = os.replace, [refusals]

    def as_on_windows(source, target):
        if Path(target).name == name and Path(target).exists() and left[0]:
            left[0] -= 1
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(atomic, "RETRY_SECONDS", (0,) * 5)
    train("Pendulum-v1", out="run", checkpoint_steps=32, **SHORT)
    assert ss.Agent.load("run").steps == 128
    assert said().count(f"{name}: Access is denied. The run goes on") == (refusals > 5)


def test_a_lock_names_its_file_and_its_holder():
    def second(*_):
        with pytest.raises(ss.InputError, match=rf"process {os.getpid()} on .* holds run/\.lock"):
            ss.resume("run")

    train("Pendulum-v1", out="run", callback=second, **SHORT)


@pytest.mark.parametrize("is_alive", [False, True])
def test_without_flock_a_holder_on_another_node_blocks_only_while_it_lives(is_alive, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "STALE_SECONDS", 60 if is_alive else 0.2)
    train("Pendulum-v1", out="run", **SHORT)
    Path("run/.holder").write_text('["node17", 4711]')
    released = threading.Event()
    if is_alive:
        threading.Thread(
            target=lock._renew, args=(Path("run").absolute, released), daemon=True
        ).start()
        with pytest.raises(ss.InputError, match=r"process 4711 on node17 holds run/\.holder"):
            ss.resume("run", steps=256)
        released.set()
    else:
        assert ss.resume("run", steps=256, workers=1, quiet=True).steps == 256


def test_a_file_system_without_fsync_is_written_all_the_same(monkeypatch):
    def unsupported(_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", unsupported)
    train("Pendulum-v1", out="run", **SHORT)
    assert ss.Agent.load("run").steps == 128


def test_a_version_1_jobs_limits_are_found(tmp_path, monkeypatch):
    files = {
        "own": "7:memory:/slurm/job_9/step_0\n4:cpu,cpuacct:/slurm/job_9\n",
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory/slurm/job_9/memory.limit_in_bytes": "1000000",
        "cpu/slurm/job_9/cpu.cfs_quota_us": "100000",
        "cpu/slurm/job_9/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUP", tmp_path / "own")
    assert (machine.usable_memory(), machine.usable_cores()) == (1_000_000, 1)


@pytest.mark.slow
def test_a_damaged_or_full_cache_of_kernels_costs_only_time():
    Path("kernel.py").write_text(
        "from surestep.util.compiler import compiled\n@compiled\ndef f(): return 7"
    )
    call = "import kernel; print(kernel.f(), len(kernel.f.stats.cache_hits))"
    assert run_python(call) == "7 0\n"
    for suffix in ("nbi", "nbc"):
        (path,) = Path("__pycache__").glob(f"*.{suffix}")
        path.write_bytes(path.read_bytes()[:50])
        assert run_python(call) == "7 0\n"
    assert run_python(call) == "7 1\n"
    shutil.rmtree("__pycache__")
    full = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (0, 0)); "
    assert run_python(full + call) == "7 0\n"


def test_cudnns_switches_are_left_as_the_user_set_them(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "deterministic", True)
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")  # after which allow_tf32 raises
    with without_tf32():
        assert (cudnn.conv.fp32_precision, cudnn.deterministic) == ("ieee", True)
    assert cudnn.conv.fp32_precision == "tf32"


def test_check_counts_a_solver_that_runs_in_another_process_as_busy():
    write_simulator(in_init="", in_step="pass")
    solve = "import time\nwhile time.process_time() < 0.06: pass"
    Path("solver.py").write_text(
        "import subprocess, sys\nfrom sim import Sim\nclass Solver(Sim):\n    def step(self, x):\n"
        f"        subprocess.run([sys.executable, '-S', '-c', {solve!r}])\n"
        "        return super().step(x)"
    )
    checkup = ss.check("solver.py:Solver", steps=5, max_time=0.5, envs=1, workers=1)
    del sys.modules["sim"]
    assert checkup.workers <= machine.usable_cores()
