"""What `check` returns."""

from dataclasses import dataclass, field

from surestep.spaces import Spaces
from surestep.spelling import spelled

LARGE, TINY = 1e6, 1e-6
WIDE_BOUNDS = 1e4


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with an environment.

    Attributes:
        name: The kind of finding, such as "ignored seed".
        is_fault: Whether training would break. Otherwise training works, but may suffer.
        text: What was seen, and what to do.
    """

    name: str
    is_fault: bool
    text: str


@dataclass
class Checkup:
    """The result of `check`. Printing it shows what `surestep check` prints.

    Attributes:
        findings: The faults and warnings.
        steps: The random steps that were taken.
        episodes: The episodes that ended in them.
        step_seconds: The mean time of a step, resets included.
        envs: The recommended number of environments for TRPO on this machine.
        workers: The recommended number of worker processes.
        user_traceback: The traceback of an exception in the environment's code.
        algo: The recommended algorithm, for steps that take this long and for any goals.
        preset: The recommended preset for its size, or None for its defaults.
    """

    findings: list[Finding] = field(default_factory=list)
    steps: int = 0
    episodes: int = 0
    step_seconds: float | None = None
    envs: int | None = None
    workers: int | None = None
    user_traceback: str | None = None
    algo: str | None = None
    preset: str | None = None

    @property
    def passed(self) -> bool:
        """Whether no finding is a fault."""
        return not any(finding.is_fault for finding in self.findings)

    def __str__(self) -> str:
        lines = [
            f"{'Fault' if finding.is_fault else 'Warning'}, {finding.name}: {finding.text}"
            for finding in self.findings
        ]
        if self.step_seconds is not None:
            lines.append(
                f"Random steps: {self.steps:,}. Episodes ended: {self.episodes:,}. "
                f"{self.step_seconds * 1e3:.3g} ms a step. For TRPO on this machine: "
                + spelled(f"--envs {self.envs} --workers {self.workers}")
            )
            preset = f" --preset {self.preset}" if self.preset else ""
            lines.append(spelled(f"Recommended: --algo {self.algo}{preset}"))
        return "\n".join([*lines, "Passed." if self.passed else "Failed."])

    def note(self, name: str, text: str, *, is_fault: bool = False) -> None:
        """Add a finding, unless there is one of that name already."""
        if all(finding.name != name for finding in self.findings):
            self.findings.append(Finding(name, is_fault, spelled(text)))

    def note_scales(self, largest_number: float, largest_reward: float, spaces: Spaces) -> None:
        """Warn of observations, rewards or actions that are very large or very small."""
        scales = []
        if largest_number > LARGE or 0 < largest_number < TINY:
            scales.append(f"the largest observation is {largest_number:.3g}")
        if largest_reward > LARGE or 0 < largest_reward < TINY:
            scales.append(f"the largest reward is {largest_reward:.3g}")
        for box in spaces.actions.continuous_leaves.values():
            if box.scale.max() > WIDE_BOUNDS:
                scales.append(
                    f"actions range over {2 * box.scale.max():.3g}, and exploration will too"
                )
        if scales:
            self.note(
                "wild scale",
                f"In random play, {'; '.join(scales)}. Observations and rewards are standardised, "
                "but a few huge values drown the rest. Check the units.",
            )
