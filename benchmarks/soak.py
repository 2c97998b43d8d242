"""Kill runs at random moments, and fill their disk. Each must end as an undisturbed one does.

    python -m benchmarks.soak [--kills 100] [--only vracer]

Linux only. The full disk is a small tmpfs, in a mount namespace that `unshare` makes.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import surestep as ss

RUNS = {
    "trpo": "Hopper-v5 --steps 16k --envs 4 --batch-size 1000 --checkpoint-steps 4000",
    "vracer": "Hopper-v5 --algo vracer --steps 4k --envs 2 --warmup-steps 500 --hidden 32,32 "
    "--batch-size 64 --checkpoint-steps 1000",
    "soft-trpo": "Hopper-v5 --algo soft-trpo --steps 3k --envs 2 --warmup-steps 500 --hidden 32,32 "
    "--critic-hidden 32,32 --batch-size 32 --checkpoint-steps 500",
}
MARK = "SURESTEP_SOAK"
SECONDS_TO_VANISH = 5.0


class Soak:
    def __init__(self, flags: str, scratch: Path) -> None:
        self._flags, self._out, self._mark = flags.split(), scratch / "run", uuid.uuid4().hex
        self._shared_memory = set(os.listdir("/dev/shm"))
        started = time.monotonic()
        self._expect(self._train(), 0)
        self._seconds, self._undisturbed = time.monotonic() - started, self._result()

    def kill_once(self, chance: random.Random) -> str | None:
        """Who was killed; None if the run had finished by then."""
        process, wants_worker = self._train(), chance.random() < 0.5
        time.sleep(chance.uniform(0, self._seconds))
        victim = None
        with suppress(psutil.NoSuchProcess):
            trainer = psutil.Process(process.pid)
            workers = trainer.children() if wants_worker else []
            (chance.choice(workers) if workers else trainer).kill()
            victim = "worker" if workers else "trainer"
        process.communicate(timeout=60)
        self._resume_and_compare()
        return victim if process.returncode else None

    def fill_the_disk(self) -> None:
        process, ballast = self._train(), self._out.with_name("ballast")
        while process.poll() is None and not (self._out / "curve.png").exists():
            time.sleep(0.005)
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while process.poll() is None:  # a replaced file frees room, so keep at it
                with suppress(OSError):
                    file.write(bytes(2**16))
        if "No space left" not in self._expect(process, 1):
            raise SystemExit("The run did not name the full disk.")
        ballast.unlink()
        self._resume_and_compare()

    def _train(self) -> "subprocess.Popen[str]":
        shutil.rmtree(self._out, ignore_errors=True)
        return self._start("train", *self._flags, "--workers", "2", "--out", str(self._out))

    def _start(self, *arguments: str) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", "surestep", *arguments, "--quiet"]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | {MARK: self._mark}, text=True, **options)

    def _expect(self, process: "subprocess.Popen[str]", status: int) -> str:
        errors = process.communicate(timeout=300)[1]
        if process.returncode != status:
            raise SystemExit(f"{process.args!r} gave status {process.returncode}:\n{errors}")
        return errors

    def _resume_and_compare(self) -> None:
        self._check_nothing_is_left()
        again = ["train", *self._flags, "--out", str(self._out), "--resume"]
        has_begun = (self._out / "settings.toml").exists()
        self._expect(self._start(*(["resume", str(self._out)] if has_begun else again)), 0)
        if self._result() != self._undisturbed:
            raise SystemExit(f"The weights or the rows differ, for {self._flags}.")
        self._check_nothing_is_left()

    def _result(self) -> tuple[dict[str, bytes], list[dict]]:
        arrays = ss.Agent.load(self._out).to_archive().arrays
        rows = map(json.loads, (self._out / "metrics.jsonl").read_text().splitlines())
        return {k: v.tobytes() for k, v in arrays.items()}, [row | {"seconds": 0} for row in rows]

    def _check_nothing_is_left(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_VANISH
        while left := [
            each
            for each in psutil.process_iter(["environ"])
            if (each.info["environ"] or {}).get(MARK) == self._mark
        ]:
            if time.monotonic() > deadline:
                raise SystemExit(f"Processes are left: {left}")
            time.sleep(0.05)
        if files := set(os.listdir("/dev/shm")) - self._shared_memory:
            raise SystemExit(f"Shared memory is left: {files}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="For each algorithm.")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.in_namespace:
        itself = [sys.executable, "-m", "benchmarks.soak", *sys.argv[1:], "--in-namespace"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", *itself])
    chance = random.Random(options.seed)
    # A /dev/shm of its own, so that other programs' files are not taken for leftovers.
    subprocess.run(["mount", "-t", "tmpfs", "soak", "/dev/shm"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "soak", scratch], check=True)
        try:
            for name in options.only:
                soak, kills = Soak(RUNS[name], Path(scratch)), Counter[str]()
                while kills.total() < options.kills:
                    kills.update(filter(None, [soak.kill_once(chance)]))
                soak.fill_the_disk()
                told = f"{name}: equal, and nothing left, after kills {dict(kills)} and a full disk"
                print(told, flush=True)
        finally:
            subprocess.run(["umount", "--lazy", scratch], check=False)


if __name__ == "__main__":
    main()
