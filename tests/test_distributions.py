"""Each family's formulas against torch.distributions, autograd and an explicit Hessian."""

import numpy as np
import pytest
import torch
from torch import distributions as td

from surestep.maths.distributions import MASKED, Beta, Categorical, Gaussian, Product, Repeated
from surestep.nets.torch.distributions import TorchDistribution


def torch_parts(family, parameters):
    """The same distribution from torch, as a list of independent parts."""
    if isinstance(family, Product | Repeated):
        parts = family.parts if isinstance(family, Product) else [family.part] * family.times
        groups = parameters.split([part.parameter_size for part in parts], dim=-1)
        return [each for pair in zip(parts, groups, strict=True) for each in torch_parts(*pair)]
    if isinstance(family, Categorical):
        return [td.Independent(td.Categorical(logits=parameters[:, None]), 1)]
    first, second = parameters.chunk(2, dim=-1)
    if isinstance(family, Beta):
        return [td.Independent(td.Beta(1 + first.exp(), 1 + second.exp()), 1)]
    return [td.Independent(td.Normal(first, second.exp()), 1)]


def torch_kl(family, old, new):
    return sum(map(td.kl_divergence, torch_parts(family, old), torch_parts(family, new)))


def torch_log_prob(family, parameters, actions):
    parts = torch_parts(family, parameters)
    own = actions.split([part.event_shape[0] for part in parts], dim=-1)
    return sum(part.log_prob(action) for part, action in zip(parts, own, strict=True))


FAMILIES = {
    "gaussian 1": Gaussian(1),
    "gaussian 17": Gaussian(17),
    "beta": Beta(3),
    "categorical": Categorical(4),
    "choices": Product([Categorical(n) for n in (3, 1, 2)]),
    "bits": Repeated(Categorical(2), 5),
    "choices and gaussian": Product([Repeated(Categorical(3), 2), Categorical(2), Gaussian(2)]),
    "choice and beta": Product([Categorical(3), Beta(2)]),
}
KINDS = pytest.mark.parametrize("kind", [np.array, torch.tensor], ids=["numpy", "torch"])


@KINDS
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_formula_matches_torch_distributions(family, kind):
    random = np.random.default_rng(0)
    old, new, tangent = random.normal(size=(3, 5, family.parameter_size))
    actions = family.sample(old, family.noise(random, 5)).astype(float)
    fixed, free = torch.tensor(old), torch.tensor(old, requires_grad=True)
    log_prob = torch_log_prob(family, free, torch.tensor(actions))
    entropy = sum(part.entropy() for part in torch_parts(family, free))
    hessian = torch.autograd.functional.hessian(lambda p: torch_kl(family, fixed, p).sum(), fixed)
    pairs = [
        (family.log_prob(kind(old), kind(actions)), log_prob.detach()),
        (family.score(kind(old), kind(actions)), torch.autograd.grad(log_prob.sum(), free)[0]),
        (family.kl(kind(old), kind(new)), torch_kl(family, fixed, torch.tensor(new))),
        (family.entropy(kind(old)), entropy.detach()),
        (family.entropy_gradient(kind(old)), torch.autograd.grad(entropy.sum(), free)[0]),
        (family.fisher(kind(old))(kind(tangent)), np.tensordot(hessian, tangent)),
        (family.mode(old), torch.cat([part.mode for part in torch_parts(family, fixed)], 1)),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-7)  # torch's trigamma has 9 digits


@KINDS
def test_a_masked_choice_is_the_choice_among_the_allowed_options(kind):
    old, new, tangent = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)
    old[:, 1] = new[:, 1] = MASKED
    whole, rest, allowed = Categorical(4), Categorical(3), [0, 2, 3]
    short_old, short_new = (torch.tensor(each[:, allowed]) for each in (old, new))
    (reference,) = torch_parts(rest, short_old)
    hessian = torch.autograd.functional.hessian(
        lambda p: torch_kl(rest, short_old, p).sum(), short_old
    )
    last = np.full((5, 1), 3, np.float32)
    pairs = [
        (whole.log_prob(kind(old), kind(last)), reference.log_prob(torch.tensor(last - 1))),
        (whole.entropy(kind(old)), reference.entropy()),
        (whole.kl(kind(old), kind(new)), torch_kl(rest, short_old, short_new)),
        (
            whole.fisher(kind(old))(kind(tangent))[:, allowed],
            np.tensordot(hessian, tangent[:, allowed]),
        ),
        (whole.fisher(kind(old))(kind(tangent))[:, 1], 0),
        (whole.score(kind(old), kind(last))[:, 1], 0),
        (whole.entropy_gradient(kind(old))[:, 1], 0),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-5)


@KINDS
def test_a_users_laplace_has_the_textbook_score_and_fisher_matrix(kind):
    family = TorchDistribution(td.Laplace(torch.zeros(3, 1), 1.0), rows=3, action_size=1)
    parameters, actions = kind([[1.0, 2.0]]), kind([[4.0]])
    np.testing.assert_allclose(family.log_prob(parameters, actions), [-np.log(4) - 1.5])
    np.testing.assert_allclose(family.score(parameters, actions), [[0.5, 0.25]])
    np.testing.assert_allclose(family.entropy_gradient(parameters), [[0, 0.5]])
    np.testing.assert_allclose(family.fisher(parameters)(kind([[0.0, 1.0]])), [[0, 0.25]])


def test_samples_follow_their_distributions():
    random, rows = np.random.default_rng(0), 40_000

    def draws(family, row, rows=rows):
        return family.sample(np.tile(row, (rows, 1)), family.noise(random, rows))

    picks = draws(Categorical(3), np.log([0.1, 0.2, 0.7]))
    np.testing.assert_allclose(np.bincount(picks[:, 0]) / rows, [0.1, 0.2, 0.7], atol=0.01)
    normal = draws(Gaussian(1), [3, np.log(0.5)])
    assert (normal.mean(), normal.std()) == pytest.approx((3, 0.5), abs=0.01)
    beta = draws(Beta(1), np.log([1, 4]))  # a = 2, b = 5
    assert (beta.mean(), beta.var()) == pytest.approx((2 / 7, 10 / (49 * 8)), rel=0.03)
    assert draws(Beta(1), Beta(1).centred(0.1)).std() == pytest.approx(0.1, rel=0.02)
    mixed = draws(Product([Repeated(Categorical(2), 2), Beta(1)]), np.log([1, 3, 9, 1, 1, 4]))
    np.testing.assert_allclose(mixed.mean(0), [0.75, 0.1, 2 / 7], atol=0.01)
    np.testing.assert_allclose(np.corrcoef(mixed.T), np.eye(3), atol=0.02)
    laplace = draws(TorchDistribution(td.Laplace(torch.zeros(3, 1), 1.0), 3, 1), [1.0, 2.0], 3000)
    assert (np.median(laplace), abs(laplace - 1).mean()) == pytest.approx((1, 2), abs=0.15)
