"""Products with the Fisher matrix, which conjugate gradient needs in place of the matrix."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from surestep.maths.arrays import Array
from surestep.maths.distributions import ActionDistribution


class LinearizedPolicy(NamedTuple):
    """One of surestep's policies at a batch of states.

    `network` is a `Linearization`: it has the distributions' parameters as `outputs`, and products
    with their Jacobian in the weights as `jvp` and `vjp`.
    """

    network: Any
    distribution: ActionDistribution


def fisher_product(
    policy: Callable[[], Any] | LinearizedPolicy, parameters: Iterable[Any] = ()
) -> Callable[[Array], Array]:
    """Return the function v -> F v, on flat vectors [weights].

    F is the Hessian of the mean KL(old || new) in the new policy's weights, at new = old. The
    learners pass a `LinearizedPolicy`, and get the closed form (Schulman et al. 2015, appendix C.1)

        F v = J' M J v / batch,

    where J is the Jacobian of the distributions' parameters, and M is the Fisher matrix of each
    distribution in its own parameters. For any other policy, autograd differentiates the KL twice.

    Args:
        policy: A function that returns the `torch.distributions.Distribution` of a fixed batch of
            states, from the present weights.
        parameters: The torch tensors that hold those weights.
    """
    if not isinstance(policy, LinearizedPolicy):
        from surestep.maths.torch_policy import kl_hessian_product

        return kl_hessian_product(policy, parameters)

    network = policy.network
    multiply_by_m = policy.distribution.fisher(network.outputs)

    def product(vector: Array) -> Array:
        tangent = network.jvp(vector)
        return network.vjp(multiply_by_m(tangent)) / len(tangent)

    return product
