# smarties' Engine and Communicator, for an application that `surestep serve` trains.
# They keep smarties' names, so that such an application runs as it is.

import copy
import os
import random
import sys
from typing import Any

from surestep_client import _TERMINATED, _TRUNCATED, Done, Policy, Server, connect

# smarties' flags that the server decides here, and the flags of `surestep serve` for them.
_SERVERS_FLAGS = {
    "--nEnvironments": "--copies",
    "--nTrainSteps": "--steps",
    "--nEvalEpisodes": "--policy RUN --episodes",
    "--restart": "--init or --policy",
    "--workerProcessesPerEnv": "mpirun within --launch",
    "--setupFolder": "absolute paths within --launch",
    "--nStepPappSett": "a run for each file, with --init",
}
_LATE_STATES = 2  # of an agent, after which an application has had time to ask terminateTraining


def _refuse(text: str) -> None:
    raise SystemExit(f"surestep: {text}")


def _tell(call: str, instead: str) -> None:
    print(f"surestep: {call} has no effect here. {instead}", file=sys.stderr)


class _Problem:
    """What the calls before the first state have said of one policy."""

    def __init__(self) -> None:
        self.state_size = self.action_size = 0
        self.observable: Any = None
        self.observation: dict = {}
        self.action: dict = {}
        self.image: Any = None

    def spaces(self, learns: bool) -> tuple:
        size = self.state_size if self.observable is None else sum(self.observable)
        shape = [size // (self.image[0] * self.image[1]), *self.image] if self.image else size
        is_discrete = "discrete" in self.action or "multi_discrete" in self.action
        box = {} if is_discrete else {"box": self.action_size}
        return {"box": shape, **self.observation}, {**box, **self.action, "learn": learns}


class Communicator:
    """States wait until an action is asked for, so that many agents take one round trip."""

    def __init__(self, server: Server, seed: int) -> None:
        self._server, self._random = server, random.Random(seed)
        self._problems, self._agents = [_Problem()], 1
        self._untracked: set = set()
        self._policies: list = []  # of each agent, once the problem is final
        self._frames: list = []
        self._asking: dict = {}  # for each agent that waits, the index of its frame
        self._actions: dict = {}
        self._late: list = []  # the agent of each state since the run was over
        self._is_over = self._has_own_policies = False

    def setNumAgents(self, nAgents: int) -> None:
        self._problem(0)
        self._agents = nAgents

    def agentsDefineDifferentMDP(self) -> None:
        self._problems = [copy.deepcopy(self._problem(0)) for _ in range(self._agents)]
        self._has_own_policies = True

    def disableDataTrackingForAgents(self, agentStart: int, agentEnd: int) -> None:
        self._problem(0)
        self._untracked.update(range(agentStart, agentEnd))

    def setStateActionDims(self, dimState: int, dimAct: int, agentID: int = 0) -> None:
        problem = self._problem(agentID)
        problem.state_size, problem.action_size = dimState, dimAct

    def setActionScales(
        self, upper_scale: Any, lower_scale: Any, areBounds: Any, agentID: int = 0
    ) -> None:
        pairs = [sorted(map(float, pair)) for pair in zip(lower_scale, upper_scale)]
        bounded = list(map(bool, areBounds)) if hasattr(areBounds, "__len__") else bool(areBounds)
        low, high = map(list, zip(*pairs))
        self._problem(agentID).action.update(low=low, high=high, bounded=bounded)

    def setActionOptions(self, n_options: Any, agentID: int = 0) -> None:
        counts = list(map(int, n_options)) if hasattr(n_options, "__len__") else [int(n_options)]
        space = {"discrete": counts[0]} if len(counts) == 1 else {"multi_discrete": counts}
        self._problem(agentID).action.update(space)

    def setStateObservable(self, is_observable: Any, agentID: int = 0) -> None:
        self._problem(agentID).observable = list(map(bool, is_observable))

    def setStateScales(self, upper_scale: Any, lower_scale: Any, agentID: int = 0) -> None:
        """smarties only starts from these scales. surestep measures its own at once."""
        self._problem(agentID)

    def setNumAppendedPastObservations(self, n_appended: int, agentID: int = 0) -> None:
        self._problem(agentID).observation["stack"] = n_appended + 1

    def setIsPartiallyObservable(self, agentID: int = 0) -> None:
        self._problem(agentID).observation["memory"] = True

    def agentsShareExplorationNoise(self, agentID: int = 0) -> None:
        self._problem(agentID).action["shared_noise"] = True

    def setPreprocessingConv2d(
        self,
        input_width: int,
        input_height: int,
        input_features: int,
        kernels_num: int,
        filters_size: int,
        stride: int,
        agentID: int = 0,
    ) -> None:
        if not self._problem(agentID).image:
            self._problem(agentID).image = input_height, input_width
            _tell("The size of setPreprocessingConv2d's layers", "--cnn chooses them.")

    def finalizeProblemDescription(self) -> None:
        declared: dict = {}
        for agent in range(len(self._policies), self._agents):
            index, learns = agent * self._has_own_policies, agent not in self._untracked
            if (index, learns) not in declared:
                name = f"{index:02d}" if self._has_own_policies else None
                declared[index, learns] = self._server.declare(
                    *self._problems[index].spaces(learns), name
                )
            self._policies.append(declared[index, learns])

    def sendInitState(self, state: Any, agentID: int = 0) -> None:
        policy = self._ready(agentID)
        if agentID in policy._agents:  # its last episode had no end
            self._flush()
            if not self._is_over:
                policy.leave(agentID)
        self._send(policy, agentID, 0, state, 0)

    def sendState(self, state: Any, reward: float, agentID: int = 0) -> None:
        self._send(self._playing(agentID), agentID, 0, state, reward)

    def sendTermState(self, state: Any, reward: float, agentID: int = 0) -> None:
        self._send(self._playing(agentID), agentID, _TERMINATED, state, reward)

    def sendLastState(self, state: Any, reward: float, agentID: int = 0) -> None:
        self._send(self._playing(agentID), agentID, _TRUNCATED, state, reward)

    def recvAction(self, agentID: int = 0) -> list:
        if agentID in self._asking:
            self._flush()
        if agentID not in self._actions:
            _refuse(f"recvAction({agentID}) needs a state of that agent, and not its last one.")
        return list(self._actions[agentID])

    def recvDiscreteAction(self, agentID: int = 0) -> int:
        """With several discrete dimensions, the first one counts fastest."""
        action, label = self._problems[agentID * self._has_own_policies].action, 0
        counts = action.get("multi_discrete", [action.get("discrete")])
        if None in counts:
            _refuse("recvDiscreteAction needs setActionOptions.")
        for count, option in reversed(list(zip(counts, self.recvAction(agentID)))):
            label = label * count + int(option)
        return label

    def getOptimizationParameters(self, agentID: int = 0) -> list:
        self.sendInitState([], agentID)
        return self.recvAction(agentID)

    def setOptimizationEvaluation(self, R: float, agentID: int = 0) -> None:
        self.sendTermState([], R, agentID)

    def terminateTraining(self) -> bool:
        return self._is_over

    def isTraining(self) -> bool:
        return os.environ.get("SURESTEP_TRAINING") != "0"

    def getUniformRandom(self, begin: float = 0, end: float = 1) -> float:
        return self._random.uniform(begin, end)

    def getNormalRandom(self, mean: float = 0, stdev: float = 1) -> float:
        return self._random.gauss(mean, stdev)

    def __getattr__(self, name: str) -> None:
        raise AttributeError(f"surestep's Communicator has no {name}.")

    def _problem(self, agent: int) -> _Problem:
        if self._policies:
            _refuse("The problem cannot be changed after its first state.")
        if not 0 <= agent < len(self._problems):
            _refuse(
                f"Agent {agent} has no problem of its own. Call agentsDefineDifferentMDP first."
            )
        return self._problems[agent]

    def _ready(self, agent: int) -> Policy:
        """Return an agent's policy, once any action that it did not ask for is out of the way."""
        self.finalizeProblemDescription()
        if not 0 <= agent < self._agents:
            _refuse(f"There is no agent {agent}, since setNumAgents has {self._agents}.")
        if agent in self._asking:
            self._flush()
        return self._policies[agent]

    def _playing(self, agent: int) -> Policy:
        policy = self._ready(agent)
        if agent not in policy._agents:
            _refuse(f"Agent {agent} has no episode under way. sendInitState begins one.")
        return policy

    def _send(self, policy: Policy, agent: int, flags: int, state: Any, reward: float) -> None:
        if self._is_over:
            self._late.append(agent)
            if self._late.count(agent) > _LATE_STATES:
                raise Done
        problem, numbers = self._problems[agent * self._has_own_policies], list(state)
        if len(numbers) != problem.state_size:
            _refuse(
                f"A state has {len(numbers)} numbers, where {problem.state_size} were declared."
            )
        if problem.observable is not None:
            numbers = [x for x, is_seen in zip(numbers, problem.observable) if is_seen]
        self._frames.append(policy._step_of(agent, flags, reward, numbers))
        if flags:
            del policy._agents[agent]
            self._actions.pop(agent, None)
            if not (self._actions or self._asking):  # no episode goes on, so the program may exit
                self._flush()
        else:
            self._asking[agent] = len(self._frames) - 1

    def _flush(self) -> None:
        (frames, self._frames), (asking, self._asking) = (self._frames, []), (self._asking, {})
        try:
            replies = [] if self._is_over else self._server.ask(frames)
        except Done:  # the application gets one more action, and may then ask terminateTraining
            self._is_over, replies = True, []
        for agent, index in asking.items():
            layout = self._policies[agent]._action
            self._actions[agent] = layout.unpack(replies[index] if replies else bytes(layout.size))


class Engine:
    """Connects to the server, and runs the application."""

    def __init__(self, args: list) -> None:
        self._words = [word for each in args[1:] for word in str(each).split("=", 1)]
        self._seed = int(os.environ.get("SURESTEP_SEED") or random.getrandbits(31))

    def parse(self) -> int:
        for word, following in zip(self._words, [*self._words[1:], ""]):
            if word in _SERVERS_FLAGS:
                instead = _SERVERS_FLAGS[word]
                print(
                    f"surestep: {word} is the server's to decide: use {instead}.", file=sys.stderr
                )
                return 1
            if word == "--randSeed":
                self.setRandSeed(int(following))
        return 0

    def setRandSeed(self, randSeed: int) -> None:
        self._seed = randSeed ^ int(os.environ.get("SURESTEP_SEED") or 0)  # anew at each start

    def run(self, callback: Any) -> None:
        with connect() as server:
            communicator = Communicator(server, self._seed)
            callback(communicator)
            communicator._flush()

    def __getattr__(self, name: str) -> object:
        if not name.startswith("set"):
            raise AttributeError(f"surestep's Engine has no {name}.")
        return lambda *_, **__: _tell(name, "The flags of `surestep serve` decide that.")
