"""The settings of CMA, which needs no gradient."""

from typing import Annotated, ClassVar, Self

from surestep.errors import InputError
from surestep.settings.algorithms import Algorithm
from surestep.settings.base import Count, PositiveCount, PositiveNumber, Widths, setting, within
from surestep.settings.help import documented
from surestep.settings.task_defaults import Task


@documented
class CMA(Algorithm):
    """An evolution strategy on the policy's weights: CMA-ES with a diagonal covariance.

    This object holds only the hyperparameters. Train with `ss.train(env, ss.CMA(), steps=...)`.
    """

    name: ClassVar[str] = "cma"
    default_envs: ClassVar[int] = 1

    hidden: Widths = setting(
        (), "Widths of the policy's hidden layers. Default: none, for a linear policy.", "N,N"
    )
    batch_size: PositiveCount = setting(1, "Episodes that each candidate plays.", "N")
    population: Annotated[Count, within(4, 10_000)] | None = setting(
        None, "Candidates in each generation. Default: 4 + 3 ln(the number of weights).", "N"
    )
    step_size: PositiveNumber = setting(
        0.3, "Standard deviation of the first candidates' weights about their mean."
    )

    def for_envs(self, envs: int, steps_per_env: int | None) -> Self:
        if steps_per_env is not None:
            raise InputError("cma plays whole episodes, so it takes no steps_per_env.")
        return self

    def resolved(self, task: Task) -> Self:
        for name, is_given in (
            ("memory", self.memory != "none"),
            ("see_previous", self.see_previous),
        ):
            if is_given:
                raise InputError(f"cma does not take {name}. trpo and vracer do.")
        return super().resolved(task)
