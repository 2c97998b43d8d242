"""Carrying out a plan whose simulators call us."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from surestep.agent import Agent
from surestep.api.conducting import BaseJob, Outcome
from surestep.bridge.learning import Budget, LearningDesk, ServedTrainer
from surestep.bridge.service import Service
from surestep.machine import keep_freed_memory, one_thread
from surestep.seeds import Purpose, random_stream
from surestep.spaces import Spaces
from surestep.storage.atomic import write_atomically
from surestep.training.checkpoint import RunState
from surestep.training.stopping import Stopper


@dataclass
class ServedJob(BaseJob):
    token: str | None = None

    def dry_run(self) -> tuple[None, str]:
        """No agent: only a client can tell the spaces."""
        return None, self._settings_toml()

    def run(self) -> Outcome:
        serving, experiment, operation = (
            self.plan.serving,
            self.plan.experiment,
            self.plan.operation,
        )
        assert serving is not None
        self.label = serving.label
        agents, state = self.checkpoint or ({}, RunState(positions=()))
        budget = Budget(experiment.steps - state.steps)
        noise = random_stream(experiment.seed, Purpose.ACTIONS, state.steps)

        def new_desk(policy: str, spaces: Spaces) -> LearningDesk:
            agents[policy] = self._admitted(self._new_agent(spaces, policy), list(agents.values()))
            threads.enter_context(one_thread())  # again, since the agent may have imported torch
            return LearningDesk(agents[policy], noise, budget)

        with Stopper(operation.max_time) as stopper, ExitStack() as threads, ExitStack() as stack:
            threads.enter_context(one_thread())
            keep_freed_memory()
            service = stack.enter_context(Service(serving, operation, self.token, new_desk))
            service.desks |= {key: LearningDesk(agents[key], noise, budget) for key in agents}
            run = self._open_run(stack, agents, state, stopper)
            # So that the simulators have ended before another run may claim their folders.
            stack.push(service)
            if self.folder:
                write_atomically(self.folder.address, f"{service.address}\n".encode())
                stack.callback(self.folder.address.unlink, missing_ok=True)
            logs = self.folder.simulators if self.folder else None
            service.open(logs, experiment.seed, state.steps, needs="steps", quiet=self.quiet)
            outcome = self._conduct(stack, ServedTrainer(run, service, budget), agents)
        return replace(outcome, reason=stopper.signal_or(outcome.reason))

    def _admitted(self, agent: Agent, others: list[Agent]) -> Agent:
        self._check_sizes(agent)
        if agent.replaying:
            taken = sum(other.replaying.layout.bytes for other in others if other.replaying)
            agent.replaying.layout.refuse_if_too_large(taken)
        return agent
