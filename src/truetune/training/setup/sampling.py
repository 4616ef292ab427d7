"""Chooses the batch size and the number of steps, and for a private run the noise."""

from dataclasses import replace
from fractions import Fraction

from truetune.distributed.process_group import Ranks
from truetune.errors import PrivacyError
from truetune.privacy.accounting.epsilon import check_delta, default_delta
from truetune.privacy.census import Census
from truetune.privacy.ledger import Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.settings.groups import StepSettings
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.private.plan import PrivacyPlan
from truetune.training.samplers import ShuffleSampler, share_of
from truetune.training.setup import defaults
from truetune.training.terminal import Log


def shuffle_sampler(steps: StepSettings, records: int, ranks: Ranks, log: Log) -> ShuffleSampler:
    size = _batch_size(defaults.batch_size(steps, records, False, ranks.world_size), records, log)
    order = steps.seed, steps.order_seed, steps.dataloader_drop_last
    sampler = ShuffleSampler(records, size, steps.fixed_steps or 0, *order)
    epochs = steps.num_train_epochs or defaults.epochs(records, size, False)
    return sampler if steps.fixed_steps else sampler.lasting(epochs)


def privacy_plan(
    settings: RunSettings, census: Census, start: ResumePoint, ranks: Ranks, log: Log
) -> PrivacyPlan:
    """A collective. It reads only public and noised values, so no choice here costs privacy."""
    steps, privacy, count = settings.steps, settings.privacy, census.count
    size = _batch_size(defaults.batch_size(steps, count, True, ranks.world_size), count, log)
    epochs = steps.num_train_epochs or defaults.epochs(count, size, True)
    length = steps.fixed_steps or share_of(epochs, Fraction(count, size))
    rate, delta = size / count, privacy.target_delta or default_delta(count)
    check_delta(delta, length)
    noise = privacy.noise_multiplier
    if noise is None:
        assert privacy.target_epsilon
        noise = _noise_for(census.ledger, privacy.target_epsilon, rate, length, delta)
    norm = privacy.per_example_max_grad_norm or defaults.CLIPPING_NORM
    mechanism = Mechanism(rate, size, noise, norm, privacy.clipping or "flat")
    seed = privacy.insecure_privacy_seed
    key = SecretKey.shared(ranks.broadcast) if seed is None else SecretKey.insecure(seed)
    plan, target = PrivacyPlan(mechanism, length, delta, census, start, key), privacy.target_epsilon
    if target and not key.is_insecure and plan.epsilon_after(length) > target:
        # Steps that were stored and are now taken again count twice, so the rest need more noise.
        noise = _noise_for(plan.spent, target, rate, max(length - start.step, 0), delta)
        log(f"The ledger holds {plan.spent.steps} steps, so the rest get a noise of {noise:g}.")
    # Machines may round differently, and all must add the same noise.
    return replace(plan, mechanism=ranks.broadcast(replace(mechanism, noise_multiplier=noise)))


def _noise_for(spent: Ledger, target: float, rate: float, steps: int, delta: float) -> float:
    if (epsilon := spent.epsilon(delta)) > 0.999 * target:
        raise PrivacyError(
            f"The census and the {spent.steps} steps whose results were stored have spent epsilon "
            f"{epsilon:.3f}, which leaves nothing of {target:g}. Raise --target_epsilon."
        )
    return spent.noise_for(target, rate, steps, delta)


def _batch_size(asked: int, records: int, log: Log) -> int:
    if asked > records:
        log(
            f"The batch asked for ({asked:,}) is larger than the data ({records:,} records), "
            "so each step takes every record."
        )
    return min(asked, records)
