"""How messages spell a setting: as a flag in the `surestep` command, and as a keyword in Python.

Messages are written with flags. Outside the command, `spelled` turns `--envs 1` into `envs=1`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# The flags that messages name. Any other is the user's own text, such as a solver's complaint.
SWITCHES = {"atari-preprocessing", "normalize-integers", "normalize-observations", "render"}
SWITCHES |= {"resume", "see-previous", "stochastic", "tensorboard"}
FLAGS = SWITCHES | set(
    """
    accept-ratio action-columns observation-columns
    algo batch-size copies critic critic-epochs damping demonstrations device distribution
    entropy-bonus entropy-share env env-arg envs eval-every fisher-fraction format frame-skip gamma
    hidden init initial-std launch learning-rate listen max-backtracks max-env-restarts
    max-episode-steps max-kl memory minibatch mlflow network on-env-error out policy-batch-size
    policy-learning-rate preset ratio-clip ray seed seeds steps steps-per-env target-entropy
    token-file tune updates-per-step vary video wandb workers wrapper
    """.split()  # noqa: SIM905
)
_PLURALS = {"env_arg": "env_args", "wrapper": "wrappers"}
_WORDS = r"adam|beta|cpu|gru|large|local|off|onnx|ppo|restart|sac|soft-trpo|trpo|vracer|[\w.]+:\w+"
_FLAG_OR_QUOTATION = re.compile(
    r"""`[^`\n]*`|(?<!\w)'[^'\n]*'|"[^"\n]*"|\b(?:serve|eval|resume) (?:RUN )?--.*"""
    r"|\braised [\w.]+: .*|(?<![\w/=-])--(?P<no>no-)?(?P<flag>[a-z]+(?:-[a-z]+)*)(?![\w/=-])"
    rf"(?: (?:(?P<key>\w+)=(?P<entry>\w+)|(?P<word>(?:{_WORDS})\b)"
    r"|(?P<value>\d+(?:[.e-]+\d+)*\b|'[^'\n]*')))?"
)
_keeps_flags = False


def spelled(message: str, users_text: str = "") -> str:
    """Return a message with its settings as the reader would write them.

    What the message repeats of `users_text`, such as a simulator's complaint, stays as it is.
    """
    if _keeps_flags:
        return message
    return _FLAG_OR_QUOTATION.sub(lambda x: x[0] if x[0] in users_text else _as_keyword(x), message)


def keep_flags(keeps: bool = True) -> None:
    """Leave flags as they are. A worker does, since its parent knows who reads the message."""
    global _keeps_flags
    _keeps_flags = keeps


@contextmanager
def on_the_command_line() -> Iterator[None]:
    """Leave flags as they are within the block."""
    before = _keeps_flags
    keep_flags()
    try:
        yield
    finally:
        keep_flags(before)


def _as_keyword(found: re.Match[str]) -> str:
    if found["flag"] not in FLAGS:
        return found[0]
    name = found["flag"].replace("-", "_")
    name = _PLURALS.get(name, name)
    if found["flag"] in SWITCHES:
        return f"{name}={not found['no']}{found.string[found.end('flag') : found.end()]}"
    if found["key"]:
        return f"{name}={{{found['key']!r}: {found['entry']}}}"
    value = repr(found["word"]) if found["word"] else found["value"]
    return f"{name}={value}" if value else f"`{name}`"
