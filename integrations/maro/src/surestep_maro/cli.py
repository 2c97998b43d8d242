"""`surestep-maro`: MARO's container scenario, for `surestep serve`."""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence

from surestep_maro import surestep_client
from surestep_maro.requirements import BadInput, require

TOPOLOGY, DURATION = "toy.4p_ssdd_l0.0", 560
# MARO's own toolkit trains on seeds below 4,096, and the client on those from a million.
FIRST_TEST_SEED, FIRST_TRAINING_SEED = 10_000, 1_000_000


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    os.environ.setdefault("SKIP_DEPLOYMENT", "TRUE")  # or MARO would rewrite ~/.maro
    try:
        require()
    except ImportError as error:
        return _failed(error, 2)
    from surestep_maro.comparison import ServeFailed

    try:
        flags.run_command(flags)
    except BadInput as error:
        return _failed(error, 2)
    except (ServeFailed, surestep_client.ServerError) as error:
        return _failed(error, 1)
    except KeyboardInterrupt:
        return 130
    return 0


def _client(flags: argparse.Namespace) -> None:
    from surestep_maro.ports import Ports
    from surestep_maro.scenario import make_env

    topology, duration = flags.topology or TOPOLOGY, flags.duration or DURATION
    env = make_env(topology, duration)
    print(f"topology {_anchored(topology)}, duration {duration}", flush=True)
    with surestep_client.connect() as server:
        ports = Ports(env, duration, server)
        for seed in flags.play or _training_seeds(flags.seed):
            print(f"seed {seed}: shortage {ports.play(seed)}", flush=True)


def _training_seeds(seed: int) -> Iterator[int]:
    """Yield episode seeds. serve's seed differs between simulators, restarts and resumptions."""
    rng = random.Random(f"{seed} {os.environ.get('SURESTEP_SEED', '')}")
    while True:
        yield rng.randrange(FIRST_TRAINING_SEED, 2**31)


def _evaluate(flags: argparse.Namespace) -> None:
    from surestep_maro import comparison
    from surestep_maro.scenario import make_env

    if flags.run and not os.path.exists(flags.run):
        raise BadInput(f"There is no run {flags.run}.")
    recorded = comparison.scenario_of(flags.run) if flags.run else (TOPOLOGY, DURATION)
    if not (recorded or flags.topology):
        raise BadInput(f"{flags.run} does not record its topology. Pass --topology.")
    recorded = recorded or (TOPOLOGY, DURATION)
    topology, duration = flags.topology or recorded[0], flags.duration or recorded[1]
    env, seeds = make_env(topology, duration), range(flags.seed, flags.seed + flags.episodes)
    learned = {}
    if flags.run:
        own = ["--topology", _anchored(topology), "--duration", str(duration)]
        acting = ["--policy", flags.run, *["--stochastic"] * flags.stochastic]
        playing = [*own, "--play", *map(str, seeds)]
        learned["The policy"] = comparison.served(flags.surestep, acting, playing)
    shortages = {**comparison.baselines(env, seeds), **learned}
    if flags.json:
        print(json.dumps(shortages))
    else:
        print(f"{topology}, {duration:,} ticks, seeds {seeds[0]} to {seeds[-1]}")
        print(comparison.table(shortages))


def _anchored(topology: str) -> str:
    return os.path.abspath(topology) if os.path.isdir(topology) else topology


def _scenario_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--topology", help=f"One of MARO's, or a folder. Default: {TOPOLOGY}.")
    parser.add_argument("--duration", type=_at_least(1), help=f"Ticks. Default: {DURATION}.")
    return parser


def _parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="surestep-maro", description=__doc__)
    commands = top.add_subparsers(required=True, dest="COMMAND")

    def command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(
            name, parents=[_scenario_flags()], allow_abbrev=False, help=summary
        )
        parser.set_defaults(run_command=run)
        return parser

    seed = _at_least(0)
    client = command("client", _client, "Play episodes, with each port an agent of surestep serve.")
    client.add_argument("--seed", type=seed, default=0, help="With serve's, decides the episodes.")
    client.add_argument(
        "--play", type=seed, nargs="+", metavar="SEED", help="Only these; then exit."
    )
    evaluate = command("evaluate", _evaluate, "Compare a policy with no action and random ones.")
    evaluate.add_argument("run", nargs="?", help="A run folder, whose scenario is the default.")
    evaluate.add_argument("--episodes", type=_at_least(1), default=5, help="Default: 5.")
    evaluate.add_argument("--seed", type=seed, default=FIRST_TEST_SEED, help="The first episode's.")
    evaluate.add_argument("--stochastic", action="store_true", help="Sample the policy's actions.")
    evaluate.add_argument("--surestep", default="surestep", metavar="PATH", help="Its command.")
    evaluate.add_argument("--json", action="store_true", help="Print each episode's shortage.")
    return top


def _at_least(low: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if (number := int(text)) < low:
            raise argparse.ArgumentTypeError(f"must be at least {low}; got {number}")
        return number

    return whole_number


def _failed(error: Exception, status: int) -> int:
    print(f"surestep-maro: {error}", file=sys.stderr)
    return status
