"""Your own algorithm, in plain torch: REINFORCE with a baseline.

surestep train CartPole-v1 --algo examples/own_algorithm.py:Reinforce --entropy-weight 0.02
"""

import torch
from torch import nn

import surestep as ss


class ReinforceLearner(ss.Learner):
    def set_up(self) -> None:
        """What this puts on `self` is saved and restored."""
        self.baseline = nn.Linear(self.policy.input_size, 1).to(self.device)
        parameters = [*self.policy.parameters(), *self.baseline.parameters()]
        self.optimizer = torch.optim.Adam(parameters, self.settings.learning_rate)

    def update(self, batch: ss.Batch) -> dict[str, torch.Tensor]:
        policy, gamma = self.policy, self.settings.gamma
        returns = policy.tensor((1 - gamma) * batch.returns(gamma))
        errors = returns - self.baseline(policy.standardized(batch.observations))[:, 0]
        advantages = ((errors - errors.mean()) / (errors.std() + 1e-8)).detach()
        entropy = policy.entropy(batch).mean()
        gain = (policy.log_prob(batch) * advantages).mean() + self.settings.entropy_weight * entropy
        self.optimizer.zero_grad()
        (errors.square().mean() - gain).backward()
        self.optimizer.step()
        return {"entropy": entropy}  # logged with the row


class Reinforce(ss.Algorithm):
    learner = ReinforceLearner

    gamma: float = 0.99
    learning_rate: float = 0.002
    entropy_weight: float = 0.001


if __name__ == "__main__":
    ss.train("CartPole-v1", Reinforce(), envs=4, steps=80_000, out="runs/reinforce", resume=True)
    ss.resume("runs/reinforce", algo=Reinforce, steps=160_000)
    agent = ss.Agent.load("runs/reinforce", algo=Reinforce)
    print("Mean return:", ss.evaluate(agent).mean)
