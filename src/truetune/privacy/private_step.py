"""The one place where a sum of clipped gradients becomes a gradient that may be released."""

from collections.abc import Callable, Mapping

from torch import Tensor

from truetune.privacy.accounting.epsilon import Phase
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.noise import add_noise
from truetune.privacy.randomness import SecretKey


def private_step(
    sums: Mapping[str, Tensor],
    mechanism: Mechanism,
    key: SecretKey,
    step: int,
    charge: Callable[[Phase], None],
    *,
    loss_scale: float = 1.0,
    offsets: Mapping[str, int] | None = None,
    ahead: Callable[..., None] | None = None,
) -> None:
    """Charges one step, then noises the clipped `sums` and divides them, in place.

    The result has the guarantee of `mechanism.phase(1)` if the units came from `mechanism.sample`,
    each adds at most `max_grad_norm * loss_scale` to the sums, every trained weight has a sum, and
    `step` is never used twice with one key. For a shard, `offsets` gives its first coordinate.
    """
    charge(mechanism.phase(1))
    (ahead or add_noise)(sums, mechanism.noise_std * loss_scale, key, step, offsets=offsets)
    for noisy_sum in sums.values():
        noisy_sum.div_(mechanism.expected_batch_size * loss_scale)
