"""The command line's flags, which are derived from the settings classes.

Values stay text here, because those classes parse and validate them.
"""

import argparse
import ast
import copy
import itertools
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from surestep import __version__
from surestep.compat.aliases import ALIASES
from surestep.config import RUN_GROUPS, setting_names
from surestep.errors import InputError, log, nearest
from surestep.registry import BUILT_IN
from surestep.settings import stable_baselines
from surestep.settings.algorithms import Algorithm, algorithm_class, listed_algorithms
from surestep.settings.base import Settings
from surestep.settings.files import KEYWORD_TABLES, typed_argument
from surestep.settings.help import described
from surestep.settings.presets import PRESETS
from surestep.settings.run import (
    CheckSettings,
    EnvSettings,
    EvalSettings,
    Experiment,
    Operation,
)
from surestep.settings.serving import UNUSED, Acting, Serving
from surestep.settings.sweeping import SweepSettings

# Repeatable flags are named for one item, and their settings for all of them.
_REPEATABLE = {
    "env_args": "--env-arg",
    "eval_env_args": "--eval-env-arg",
    "reset_options": "--reset-option",
    "wrappers": "--wrapper",
    "log_info": "--log-info",
    "limits": "--limit",
    "policy_config": "--policy-config",
    "baseline": "--baseline",
    "demonstrations": "--demonstrations",
    "observation_columns": "--observation-columns",
    "action_columns": "--action-columns",
    "critic_only": "--critic-only",
    "vary": "--vary",
}
_WIDTH_FLAGS = ["--hidden"], ["--critic-hidden"], ["--encoder"]
_HINTS_FOR_UNKNOWN_FLAGS = {
    "--level": " Write --env-arg level=N.",
    "--monitor": " To record episodes: surestep eval RUN --video FILE",
    "--token": " Others could read it there. Set SURESTEP_TOKEN, or pass --token-file.",
    "--n-steps": " Write --steps.",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser with short error messages, no abbreviations and no defaults."""

    def __init__(self, **options: Any) -> None:
        # Flags that were not given stay out of the result, so that a file or preset can set them.
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"surestep: {message}\nSee `{self.prog} --help`.\n")

    def flags(self) -> list[str]:
        """Return every flag that this parser accepts."""
        return [flag for action in self._actions for flag in action.option_strings]


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the flags that were given, by their settings' names, and the "command".

    A command line that cannot be parsed prints a hint and exits with status 2.
    """
    top, commands = build_parsers()
    if arguments and arguments[0] in ("train", "serve", "sweep"):
        _add_own_algorithm(commands[arguments[0]], _normalize_arguments(arguments))
    if not arguments:
        top.print_help()
        top.exit(2)
    if not arguments[0].startswith("-") and arguments[0] not in commands:
        top.error(f"There is no command {arguments[0]!r}.{nearest(arguments[0], commands)}")
    namespace, unknown = top.parse_known_args(_normalize_arguments(arguments))
    command = commands[namespace.command]
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), unknown[0])
        word = word.partition("=")[0]
        if word in _HINTS_FOR_UNKNOWN_FLAGS:
            hint = _HINTS_FOR_UNKNOWN_FLAGS[word]
        elif namespace.command == "resume" and word in commands["train"].flags():
            hint = " A run keeps its settings; start another for new ones."
        else:
            hint = nearest(word, set(command.flags()) - {"-h", "--help"})
        command.error(f"{word!r} is not understood here.{hint}")
    flags = vars(namespace)
    if "ENV" in flags:
        if flags.get("env", flags["ENV"]) != flags["ENV"]:
            log.warning(f"--env has no effect, since the environment is {flags['ENV']!r}.")
        flags["env"] = flags.pop("ENV")
    for name in KEYWORD_TABLES:
        if isinstance(flags.get(name), list):
            flags[name] = dict(flags[name])
    return flags


def build_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Return the top-level parser, and the parser of each subcommand by its name."""
    top = _Parser(prog="surestep", description="Trust-region reinforcement learning.")
    top.add_argument("--version", action="version", version=f"surestep {__version__}")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, usage, summary, add_flags in (
        ("train", "ENV", "Train an agent.", _add_train),
        ("resume", "DIR", "Continue a run to its total, or to a new one.", _add_resume),
        ("eval", "RUN", "Play episodes with an agent or a controller.", _add_eval),
        ("report", "RUN...", "Write one page of curves and diagnostics.", _add_report),
        ("sweep", "ENV", "Train several seeds and settings, and rank them.", _add_sweep),
        ("check", "ENV", "Try an environment, and say what would break or slow it.", _add_check),
        ("export", "RUN", "Write the policy alone, as ONNX, NumPy or C.", _add_export),
        ("serve", "", "Learn from, or act for, simulators that own their loop.", _add_serve),
        ("client", "LANGUAGE", "Write out a client for serve, and an example.", _add_client),
    ):
        commands[name] = command = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            usage=" ".join(f"surestep {name} {usage} [flags]".split()),
        )
        add_flags(command)
        _add_switch(command, "--debug", "Show the traceback of any error.")
    _add_switch(top, "--debug", argparse.SUPPRESS)
    return top, commands


def _add_train(parser: _Parser) -> None:
    env_help = EnvSettings.model_fields["env"].description
    parser.add_argument("ENV", nargs="?", help=env_help)
    _add_start_flags(parser)
    _add_settings(parser, "the run", Experiment)
    _add_settings(parser, "the environment", EnvSettings)
    _add_settings(parser, "where and how it runs", Operation)
    _add_algorithms(parser)


def _add_serve(parser: _Parser) -> None:
    _add_start_flags(parser)
    _add_settings(parser, "the simulators", Serving)
    _add_settings(parser, "acting without learning", Acting)
    _add_switch(parser, "--json", "With --episodes: print the returns and reports as JSON.")
    _add_settings(parser, "the run", Experiment, UNUSED)
    _add_settings(parser, "where and how it runs", Operation, UNUSED)
    _add_algorithms(parser)
    # Hidden flags: the settings then say why serve has no use for them, which argparse cannot.
    for name in set(UNUSED) - Acting.model_fields.keys():
        parser.add_argument(flag_for(name), dest=name, nargs="?", const=1, help=argparse.SUPPRESS)


def _add_sweep(parser: _Parser) -> None:
    _add_settings(parser, "the sweep", SweepSettings)
    _add_train(parser)


def _add_report(parser: _Parser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="A run folder, or a folder of them.")
    parser.add_argument(
        "--out", metavar="FILE", help="In .html or .png. Default: report.html, in RUN if it is one."
    )
    _add_switch(parser, "--tensorboard", "Also write each run's metrics to its tensorboard/.")


def _add_check(parser: _Parser) -> None:
    parser.add_argument("ENV", nargs="?", help=EnvSettings.model_fields["env"].description)
    parser.add_argument(
        "--config", metavar="FILE", help="Take the environment, envs and workers from train's file."
    )
    _add_switch(parser, "--json", "Print the findings as JSON.")
    _add_settings(parser, "the trial", CheckSettings)
    _add_settings(parser, "the environment", EnvSettings, ["env"])


def _add_export(parser: _Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run folder, or an agent file.")
    parser.add_argument(
        "--out", metavar="FILE", required=True, help="An earlier export is replaced."
    )
    parser.add_argument("--format", help="onnx, numpy or c. Default: by the file's suffix.")
    _add_switch(parser, "--mask", "Give the ONNX model an input for an action mask.")
    _add_own_code(parser, "your own code, if the agent has any")


def _add_own_code(parser: _Parser, title: str) -> None:
    """Add --network and --algo, which say where a saved agent's user-defined code is."""
    _add_fields(
        parser, title, {name: EvalSettings.model_fields[name] for name in ("network", "algo")}
    )


def _add_client(parser: _Parser) -> None:
    parser.add_argument("language", type=str.lower, choices=["python", "c", "fortran", "smarties"])
    parser.add_argument("--out", metavar="DIR", help="The folder. Default: the present one.")


def _add_start_flags(parser: _Parser) -> None:
    """Add the flags that start a run and belong to no settings class."""
    parser.add_argument("--algo", help=f"{', '.join(BUILT_IN)}, or file.py:Class. Default: trpo.")
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one in runs/.")
    parser.add_argument(
        "--config", metavar="FILE", help="Settings in TOML, YAML or JSON. Flags win."
    )
    presets = ", ".join(PRESETS)
    parser.add_argument("--preset", metavar="NAME", help=f"Settings below --config: {presets}.")
    _add_switch(parser, "--resume", "Start the run, or continue it if --out holds it.")
    _add_switch(parser, "--dry-run", "Print the resolved settings as TOML, and write nothing.")
    _add_switch(parser, "--quiet", "Show no progress.")


def _add_algorithms(parser: _Parser) -> None:
    """Add the flags of the listed algorithms, and other programs' aliases for settings."""
    for title, fields in algorithm_groups(listed_algorithms()).items():
        _add_fields(parser, title, fields)
    group = parser.add_argument_group("the names of pytorch-trpo, parallel-trpo and smarties")
    for alias, name in ALIASES.items():
        meaning = "ENV" if name == "env" else flag_for(name)
        group.add_argument(flag_for(alias), dest=alias, metavar="X", help=f"The same as {meaning}.")
    group = parser.add_argument_group("the names of Stable-Baselines3, where they mean the same")
    for name in sorted(stable_baselines.NAMES):
        same = stable_baselines.SAME.get(name)
        text = f"The same as {flag_for(same[0])}." if same else argparse.SUPPRESS  # gets a hint
        if flag_for(name) not in parser.flags():
            group.add_argument(
                flag_for(name), dest=name, nargs="?", const=True, metavar="X", help=text
            )


def algorithm_groups(algorithms: dict[str, type[Algorithm]]) -> dict[str, dict[str, FieldInfo]]:
    """Group the algorithms' settings under titles that name the algorithms that have them.

    Each setting appears once.
    """
    groups: dict[str, dict[str, FieldInfo]] = {}
    for name in dict.fromkeys(setting_names(*algorithms.values())):
        fields = {key: kind.model_fields.get(name) for key, kind in algorithms.items()}
        owned = {key: field for key, field in fields.items() if field}
        title = "every algorithm" if len(owned) == len(fields) else ", ".join(owned)
        groups.setdefault(title, {})[name] = _merge_fields(owned)
    return groups


def _merge_fields(fields: dict[str, FieldInfo]) -> FieldInfo:
    """Merge the fields that several algorithms have for one setting, for use in --help.

    The result is the first field. Its description goes on with the other algorithms' descriptions
    and defaults, where these differ.
    """
    owners: dict[str, list[str]] = {}
    for key, field in fields.items():
        owners.setdefault(described(field), []).append(key)
    first, *others = owners
    merged = copy.copy(next(iter(fields.values())))
    merged.default, merged.description = None, first
    for before, text in zip(owners, others, strict=False):
        shared = before.partition(" Default: ")[0]
        text, names = text.removeprefix(shared).strip(), ", ".join(owners[text])
        merged.description += f" For {names}: {text.removeprefix('Default: ')}"
    return merged


def _add_own_algorithm(parser: _Parser, arguments: Sequence[str]) -> None:
    """Add the flags of the algorithm that --algo names, if that is a user's or an unlisted one."""
    words = [word for argument in arguments for word in re.split("(?<=^--algo)=", argument)]
    named = [value for flag, value in itertools.pairwise(words) if flag == "--algo"]
    unlisted = BUILT_IN.keys() - listed_algorithms().keys()
    if not (named and (":" in named[-1] or named[-1].lower() in unlisted)):
        return
    algorithm = algorithm_class(named[-1])
    shared = [*setting_names(*listed_algorithms().values(), *RUN_GROUPS), *ALIASES]
    shared += stable_baselines.NAMES
    fields = {name: field for name, field in algorithm.model_fields.items() if name not in shared}
    for name in fields:
        if flag_for(name) in parser.flags():
            raise InputError(f"{algorithm.__name__}'s setting {name} has the name of a flag.")
    _add_fields(parser, algorithm.name, fields)


def _add_resume(parser: _Parser) -> None:
    parser.add_argument("run", metavar="DIR", help="A run folder.")
    parser.add_argument("--steps", metavar="N", help="A new total. Default: the run's own.")
    _add_switch(parser, "--quiet", "Show no progress.")
    _add_settings(
        parser, "where and how it runs (default: as before, without --max-time)", Operation
    )
    _add_settings(parser, "the simulators of a served run", Serving, ["policy_config"])
    moved = "env", "env_args", "wrappers", "eval_env", "eval_env_args"
    fields = EnvSettings.model_fields | Experiment.model_fields
    _add_fields(parser, "the environment, if it has moved", {name: fields[name] for name in moved})
    _add_own_code(parser, "your own code, if it has moved")


def _add_eval(parser: _Parser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="A run folder, an agent file, FILE.py:NAME, or random."
    )
    _add_switch(parser, "--json", "Print the figures, and each episode's, as JSON.")
    parser.add_argument("--plot", metavar="FILE", help="Draw the episodes, as in episodes.png.")
    parser.add_argument("--record", metavar="FILE", help="Keep their steps, as in episodes.npz.")
    parser.add_argument("--video", metavar="FILE", help="Film the episodes, as in walk.mp4.")
    _add_settings(parser, "the episodes", EvalSettings)
    _add_settings(parser, "the environment (default: as in training)", EnvSettings)


def _add_switch(parser: _Parser, flag: str, description: str) -> None:
    parser.add_argument(flag, action="store_true", help=description)


def _add_settings(
    parser: _Parser, title: str, settings: type[Settings], skip: Iterable[str] = ()
) -> None:
    """Add a titled group with a flag for each setting of a class, except those in `skip`."""
    fields = settings.model_fields
    _add_fields(parser, title, {name: fields[name] for name in fields if name not in skip})


def _add_fields(parser: _Parser, title: str, fields: dict[str, FieldInfo]) -> None:
    """Add a titled group with a flag for each field."""
    group = parser.add_argument_group(title)
    for name, field in fields.items():
        options: dict[str, Any] = {"dest": name, "help": described(field).replace("%", "%%")}
        if is_switch(field):
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = field.title
        if name in _REPEATABLE:
            options.update(action="append", type=_key_and_value if name in KEYWORD_TABLES else str)
        group.add_argument(flag_for(name), **options)


def is_switch(field: FieldInfo) -> bool:
    """Return whether a setting is a boolean, and so has the flags --name and --no-name."""
    return field.annotation in (bool, bool | None)


def flag_for(name: str) -> str:
    """Return the flag for a setting's name, such as --max-kl for max_kl."""
    return _REPEATABLE.get(name, f"--{name.replace('_', '-')}")


def _key_and_value(text: str) -> tuple[str, Any]:
    """Parse the KEY=VALUE of an --env-arg."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError(f"write it as KEY=VALUE; got {text!r}.")
    typed = typed_argument(value)
    if typed == value and (meant := _python_value(value)):
        log.warning(
            f"{text} gives the text {value!r}. For Python's {meant}, write "
            f"{shlex.quote(f'{key}=<literal> {meant}')}."
        )
    return key.strip(), typed


def _python_value(text: str) -> str | None:
    """Return the Python literal that someone may mean by a text that is no TOML value."""
    words = {"none": None, "null": None, "true": True, "false": False, "yes": True, "no": False}
    if text.lower() in words:
        return repr(words[text.lower()])
    try:
        return repr(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _normalize_arguments(arguments: Sequence[str]) -> list[str]:
    """Rewrite the spellings that argparse would refuse.

    --max_kl becomes --max-kl, and `--hidden 64 64` becomes `--hidden 64,64`. A negative number such
    as -1e-3 is joined to its flag, so that it is not taken for a flag itself.
    """
    normalized: list[str] = []
    for word in arguments:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            normalized.append(flag.replace("_", "-") + equals + value)
        elif normalized[-1:] == ["--normalize"] and word.lower() not in ("true", "false"):
            normalized[-1:] = "--normalize=true", word
        elif normalized[-2:-1] in _WIDTH_FLAGS and word.rstrip(",").isdigit():
            normalized[-1] += f",{word}"
        elif normalized and re.fullmatch(r"--[\w-]+", normalized[-1]) and re.match(r"-[\d.]", word):
            normalized[-1] += f"={word}"
        else:
            normalized.append(word)
    return normalized
