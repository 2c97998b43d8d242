"""surestep, sb3-contrib's TRPO, Tianshou's TRPO and the bare simulator, in turns.

Run it by `make benchmark`, on a machine that does nothing else. It prints Markdown tables.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import surestep as ss
from benchmarks.measure import ROOT, Measurement, measure

TASKS = ["CartPole-v1", "HalfCheetah-v5", "Hopper-v5"]
PEERS = {"sb3-contrib": "benchmarks.peers.sb3", "Tianshou": "benchmarks.peers.tianshou_trpo"}
# How to run surestep at a peer's own settings for HalfCheetah.
AS_PEER = {
    "sb3-contrib": ["--config", ROOT / "benchmarks/peers/sb3-halfcheetah.toml"],
    "Tianshou": ["--preset", "tianshou"],
}
Result = tuple[Measurement, float]  # and the final return


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[int], Result]  # takes a seed
    rivals: tuple[str, ...] = ()  # its ratio is to the fastest of these


def run_surestep(task: str, steps: int, flags: list[object], seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = "train", task, "--steps", steps, "--seed", seed, "--out", folder, *flags
        measured = measure(sys.executable, "-m", "surestep", *command)
        return measured, ss.evaluate(folder, episodes=10, seed=1000).mean


def run_peer(command: list[object], steps: int, seed: int) -> Result:
    measured = measure(*command, "--steps", steps, "--seed", seed, until="trained")
    return measured, json.loads(measured.lines[-1])["mean"]


def peer_command(peers: Path, peer: str, task: str) -> list[object]:
    """With the peer's fastest layout, which is searched for once per machine."""
    command = [peers.absolute() / "bin/python", "-m", PEERS[peer], task]
    found = peers / f"layout-{peer}-{task}.json"
    if not found.exists():
        print(f"Searching for {peer}'s fastest layout on {task}", file=sys.stderr)
        found.write_text(measure(*command).lines[-1])
    print(f"{peer} on {task}: {found.read_text()}", file=sys.stderr)
    return [*command, "--layout", found.read_text()]


def contenders(peers: Path, task: str, steps: int) -> list[Contender]:
    entries = [Contender("surestep", partial(run_surestep, task, steps, []), tuple(PEERS))]
    for peer in PEERS:
        entries.append(Contender(peer, partial(run_peer, peer_command(peers, peer, task), steps)))
        if task == "HalfCheetah-v5":
            run = partial(run_surestep, task, steps, AS_PEER[peer])
            entries.append(Contender(f"surestep at {peer}'s settings", run, (peer,)))
    return entries


def compare(peers: Path, task: str, steps: int, rounds: int) -> tuple[list[list[str]], list[str]]:
    """One task's rows for the table of programs, and its row for that of the simulator."""
    entries = contenders(peers, task, steps)
    results: dict[str, list[Result]] = defaultdict(list)
    simulator = []
    for seed in range(rounds):
        for entry in entries:
            results[entry.name].append(entry.run(seed))
            seconds = results[entry.name][-1][0].seconds
            print(f"{task}, seed {seed}, {entry.name}: {seconds:.1f} s", file=sys.stderr)
        command = sys.executable, "-m", "benchmarks.simulator", task, "--steps", steps
        simulator.append(json.loads(measure(*command).lines[-1]))

    speed = {
        name: steps / statistics.fmean(measured.seconds for measured, _ in runs)
        for name, runs in results.items()
    }
    rows = []
    for entry in entries:
        runs, rival = results[entry.name], max(map(speed.get, entry.rivals), default=None)
        ratio = f"{speed[entry.name] / rival:.1f}x" if rival else ""
        memory = max(measured.peak_mb for measured, _ in runs)
        returns = "; ".join(f"{final:,.0f}" for _, final in runs)
        rows.append(
            [task, entry.name, f"{speed[entry.name]:,.0f}", ratio, f"{memory:.0f}", returns]
        )
    bare, rollouts = (
        statistics.harmonic_mean([each[key] for each in simulator]) for key in ("bare", "rollouts")
    )
    shares = f"{rollouts / bare:.0%}", f"{speed['surestep'] / bare:.0%}"
    return rows, [task, f"{bare:,.0f}", *shares]


def memory_rows() -> Iterable[list[str]]:
    for steps in (100_000, 1_000_000):
        measured, _ = run_surestep("HalfCheetah-v5", steps, [], seed=0)
        figures = measured.seconds, measured.peak_mb, measured.largest_child_mb
        yield [f"{steps:,}", *(f"{figure:.0f}" for figure in figures)]


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3, help="each with a seed of its own")
    args = parser.parse_args()
    compared = [compare(args.peers, task, args.steps, args.rounds) for task in args.tasks]
    print_table(
        ["Task", "Program", "Steps/s", "Ratio", "Peak MB", "Final returns"],
        [row for rows, _ in compared for row in rows],
    )
    print_table(
        ["Task", "Two bare simulators, steps/s", "Rollouts alone", "Whole run"],
        [row for _, row in compared],
    )
    print_table(["HalfCheetah-v5 steps", "Seconds", "Peak MB", "Largest worker, MB"], memory_rows())


if __name__ == "__main__":
    main()
