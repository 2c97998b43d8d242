"""Who is compared with whom, and how each is run."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import surestep as ss
from benchmarks.measure import ROOT, Measurement, measure

SCRIPTS = {
    "sb3-contrib": "benchmarks.peers.sb3",
    "Tianshou": "benchmarks.peers.tianshou_trpo",
    "Stable-Baselines3": "benchmarks.peers.sb3_ppo",
    "sb3-contrib's CNN": "benchmarks.peers.sb3_atari",
}
# How to run surestep at a peer's own settings for HalfCheetah.
AS_PEER = {
    "sb3-contrib": ["--config", ROOT / "benchmarks/peers/sb3-halfcheetah.toml"],
    "Tianshou": ["--preset", "tianshou"],
    "Stable-Baselines3": ["--config", ROOT / "benchmarks/peers/sb3-ppo.toml"],
}
TRPO_PEERS = "sb3-contrib", "Tianshou"
Result = tuple[Measurement, float]  # and the final return


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[int, int], Result]  # takes the steps and a seed
    rivals: tuple[str, ...] = ()  # its ratio is to the fastest of these


@dataclass(frozen=True)
class Contest:
    title: str
    task: str
    steps: int
    contenders: Callable[[Path, str], list[Contender]]  # takes the peers' folder and the task


def run_surestep(task: str, flags: list[object], steps: int, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = "train", task, "--steps", steps, "--seed", seed, "--out", folder, *flags
        measured = measure(sys.executable, "-m", "surestep", *command)
        return measured, ss.evaluate(folder, episodes=10, seed=1000).mean


def run_script(command: list[object], steps: int, seed: int) -> Result:
    measured = measure(*command, "--steps", steps, "--seed", seed, until="trained")
    return measured, json.loads(measured.lines[-1])["mean"]


def peer_command(peers: Path, name: str, task: str, *search_flags: str) -> list[object]:
    """Return the command that runs a peer at its fastest layout, which is searched for once."""
    command = [peers.absolute() / "bin/python", "-m", SCRIPTS[name], task]
    found = peers / f"layout-{name}-{task.replace('/', '-')}{''.join(search_flags)}.json"
    if not found.exists():
        print(f"Searching for {name}'s fastest layout on {task}", file=sys.stderr)
        found.write_text(measure(*command, *search_flags).lines[-1])
    print(f"{name} on {task}: {found.read_text()}", file=sys.stderr)
    return [*command, "--layout", found.read_text()]


def peer(peers: Path, name: str, task: str, *search_flags: str) -> Contender:
    return Contender(name, partial(run_script, peer_command(peers, name, task, *search_flags)))


def at_settings_of(name: str, task: str) -> Contender:
    run = partial(run_surestep, task, AS_PEER[name])
    return Contender(f"surestep at {name}'s settings", run, (name,))


def trpo(peers: Path, task: str) -> list[Contender]:
    ours = Contender("surestep", partial(run_surestep, task, []), TRPO_PEERS)
    return [ours, *(peer(peers, name, task) for name in TRPO_PEERS)]


def trpo_in_more_ways(peers: Path, task: str) -> list[Contender]:
    own = partial(run_surestep, task, ["--network", f"{ROOT}/benchmarks/own_network.py:mlp"])
    return [
        *trpo(peers, task),
        *(at_settings_of(name, task) for name in TRPO_PEERS),
        Contender("surestep with a user's MLP", own, TRPO_PEERS),
    ]


def own_loop(peers: Path, task: str) -> list[Contender]:
    run = partial(run_script, [sys.executable, "-m", "benchmarks.own_loop", task])
    rival = peer(peers, "sb3-contrib", task, "--one-env")
    return [Contender("surestep, `act` and `observe`", run, (rival.name,)), rival]


def ppo(peers: Path, task: str) -> list[Contender]:
    return [at_settings_of("Stable-Baselines3", task), peer(peers, "Stable-Baselines3", task)]


def atari(peers: Path, task: str) -> list[Contender]:
    rival, run = (
        peer(peers, "sb3-contrib's CNN", task),
        partial(run_surestep, task, ["--preset", "atari"]),
    )
    return [Contender("surestep, `--preset atari`", run, (rival.name,)), rival]


CONTESTS = {
    "cartpole": Contest("TRPO", "CartPole-v1", 200_000, trpo),
    "halfcheetah": Contest("TRPO", "HalfCheetah-v5", 200_000, trpo_in_more_ways),
    "hopper": Contest("TRPO", "Hopper-v5", 200_000, trpo),
    "loop": Contest("TRPO on one environment", "CartPole-v1", 60_000, own_loop),
    "ppo": Contest("PPO", "HalfCheetah-v5", 300_000, ppo),
    "atari": Contest("TRPO", "ALE/Breakout-v5", 61_440, atari),
}
