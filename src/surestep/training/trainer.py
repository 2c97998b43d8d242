"""Training one agent on environments that a sampler steps."""

from surestep.errors import EnvError, log
from surestep.evaluation import CAP_NOTICE, Evaluation
from surestep.rollout.collector import RolloutRequest
from surestep.rollout.evaluation import EvaluationRequest
from surestep.rollout.sampler import Sampler
from surestep.storage.metrics import Row
from surestep.storage.run_folder import SHARED
from surestep.training.loop import Loop, Run


class Trainer(Loop):
    def __init__(self, run: Run, sampler: Sampler) -> None:
        steps = run.config.experiment.steps
        super().__init__(run, steps - steps % sampler.config.envs)
        self._agent, self._sampler, self._restarts = run.agents[SHARED], sampler, 0

    def steps_so_far(self) -> int:
        return self.state.steps + self._sampler.steps_in_flight()

    def _update(self) -> None:
        left, envs = self.total - self.state.steps, self._sampler.config.envs
        steps = min(max(1, self._agent.learner.steps_wanted() // envs) * envs, left)
        with self.stopper.interruptible():
            rollout = self._sampler.collect(self._order(steps), self._work_ahead)
        for failure in rollout.failures:
            self._go_on_after(EnvError(failure), "Its episode is dropped, and it starts anew.")
        self._learn(SHARED, rollout, rollout.steps >= left, self._sampler.submit)

    def _work_ahead(self) -> None:
        with self.stopper.shielded(), self._timing("learning"):
            self._at_boundary = False
            self._agent.work_ahead()
            self._at_boundary = True

    def _go_on_after(self, failure: EnvError, consequence: str) -> None:
        if self._order().restarts_left <= 0:
            raise failure
        self._restarts += 1
        log.warning(f"{failure} {consequence}")

    def _order(self, steps: int = 0) -> RolloutRequest:
        operation = self.config.operation
        allowed = operation.max_env_restarts if operation.on_env_error == "restart" else 0
        done = self.state.steps
        return RolloutRequest(
            self._agent.collecting_actor(), done, steps, self.total - done, allowed - self._restarts
        )

    def _complete(self, row: Row) -> None:
        """Evaluate, if that is due."""
        experiment, state, agent = self.config.experiment, self.state, self._agent
        every = experiment.eval_every
        if not every:
            return
        if state.steps // every == state.evaluated_at // every and state.steps < self.total:
            return
        episodes, level = range(experiment.eval_episodes), agent.curriculum_level
        match = EvaluationRequest(agent.actor(), episodes, experiment.seed, level=level)
        try:
            with self._timing("evaluating"), self.stopper.interruptible():
                result = Evaluation.of(self._sampler.play(match))
        except EnvError as error:
            self._go_on_after(error, "This evaluation is skipped.")
            return
        if result.capped:
            self._notice_once(CAP_NOTICE)
        row["eval_return"], state.evaluated_at = result.mean, state.steps
        if state.best_return is None or result.mean > state.best_return:
            if self._run.recorder:
                self._run.recorder.save_best(agent, result.mean)
            state.best_return = result.mean
