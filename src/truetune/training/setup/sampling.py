"""Chooses the batch size and the number of steps, and for a private run the noise."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial

from dp_accounting.gaussian_mechanism import get_sigma_gaussian

from truetune.distributed.process_group import Ranks
from truetune.errors import PrivacyError
from truetune.privacy.accounting.epsilon import check_delta, default_delta
from truetune.privacy.census import Census
from truetune.privacy.ledger import HeadCharge, Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.settings.groups import StepSettings
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.resume import CLIPPING_NORM, LAST_STEP, ResumePoint
from truetune.training.private.plan import HeadPlan, PrivacyPlan
from truetune.training.run import ModelBundle
from truetune.training.samplers import ShuffleSampler, share_of
from truetune.training.setup import defaults, recipe
from truetune.training.terminal import Log


def shuffle_sampler(steps: StepSettings, records: int, ranks: Ranks, log: Log) -> ShuffleSampler:
    size = _batch_size(defaults.batch_size(steps, records, False, ranks.world_size), records, log)
    order = steps.seed, steps.order_seed, steps.dataloader_drop_last
    sampler = ShuffleSampler(records, size, steps.fixed_steps or 0, *order)
    epochs = steps.num_train_epochs or defaults.epochs(records, size, False)
    return sampler if steps.fixed_steps else sampler.lasting(epochs)


def privacy_plan(
    bundle: ModelBundle, settings: RunSettings, census: Census, start: ResumePoint, log: Log
) -> PrivacyPlan:
    """A collective. It reads only public and noised values, so no choice here costs privacy."""
    privacy, ranks, count = settings.privacy, bundle.mesh.ranks, census.count
    delta, target = privacy.target_delta or default_delta(count), privacy.target_epsilon
    seed = privacy.insecure_privacy_seed
    key = SecretKey.shared(ranks.broadcast) if seed is None else SecretKey.insecure(seed)
    norm, style = privacy.per_example_max_grad_norm or defaults.CLIPPING_NORM, privacy.clipping
    before, head, share = census.ledger, None, 0.0
    if target:
        if settings.recipe.private_head and start.meta:  # The checkpoint holds the head.
            before = replace(before, heads=start.spent.heads[-1:])
            if settings.leaves_clipping_open:
                norm = float(start.meta.may_differ[CLIPPING_NORM])
        elif settings.recipe.private_head:
            head, share = ranks.on_first(
                partial(_head, bundle, settings, census, start, delta, key)
            )
            before = replace(before, heads=(head.charge,))
        had_no_steps = start.meta and start.meta.may_differ.get(LAST_STEP) == "0"
        if share == 1 or (had_no_steps and before.heads and not settings.steps.has_length):
            unused = Mechanism(1.0, count, before.heads[0].noise_multiplier, norm)
            return PrivacyPlan(unused, 0, delta, census, start, key, head)
        mu = math.sqrt(1 - share) / get_sigma_gaussian(target, delta)
        size, length = ranks.broadcast(recipe.batch_and_steps(bundle, settings, census, mu, start))
        size = _batch_size(size, count, log)
    else:
        size, length = _for_given_noise(settings.steps, count, ranks, log)
    check_delta(delta, length)
    rate, noise = size / count, privacy.noise_multiplier
    if noise is None:
        assert target
        noise = _noise_for(before, target, rate, length, delta)
    mechanism = Mechanism(rate, size, noise, norm, style or "flat")
    plan = PrivacyPlan(mechanism, length, delta, census, start, key, head)
    if target and not key.is_insecure and plan.epsilon_after(length) > target:
        # Steps that were stored and are now taken again count twice, so the rest need more noise.
        noise = _noise_for(plan.spent, target, rate, max(length - start.step, 0), delta)
        log(f"The ledger holds {plan.spent.steps} steps, so the rest get a noise of {noise:g}.")
    # Machines may round differently, and all must add the same noise.
    return replace(plan, mechanism=ranks.broadcast(replace(mechanism, noise_multiplier=noise)))


def _head(
    bundle: ModelBundle,
    settings: RunSettings,
    census: Census,
    start: ResumePoint,
    delta: float,
    key: SecretKey,
) -> tuple[HeadPlan, float]:
    """Returns the head's plan, and its share of what is left of the budget."""
    target, spent = settings.privacy.target_epsilon, start.spent.joined(census.ledger)
    assert target
    with_all = _noise_for(spent, target, 1.0, 1, delta)
    budget = recipe.head_budget(bundle, settings, census, 1 / with_all)
    noise = float(f"{with_all / math.sqrt(budget.share):.5g}")
    return HeadPlan(HeadCharge(key.token("head"), noise), budget.sample_rate), budget.share


def _for_given_noise(steps: StepSettings, count: int, ranks: Ranks, log: Log) -> tuple[int, int]:
    size = _batch_size(defaults.batch_size(steps, count, True, ranks.world_size), count, log)
    epochs = steps.num_train_epochs or defaults.epochs(count, size, True)
    return size, steps.fixed_steps or share_of(epochs, Fraction(count, size))


def _noise_for(spent: Ledger, target: float, rate: float, steps: int, delta: float) -> float:
    if (epsilon := spent.epsilon(delta)) > 0.999 * target:
        head = ", the private head" if spent.heads else ""
        raise PrivacyError(
            f"The census{head} and the {spent.steps} steps whose results were stored have spent "
            f"epsilon {epsilon:.3f}, which leaves nothing of {target:g}. Raise --target_epsilon."
        )
    return spent.noise_for(target, rate, steps, delta)


def _batch_size(asked: int, records: int, log: Log) -> int:
    if asked > records:
        log(
            f"The batch asked for ({asked:,}) is larger than the data ({records:,} records), "
            "so each step takes every record."
        )
    return min(asked, records)
