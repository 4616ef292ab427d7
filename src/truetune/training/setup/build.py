"""Settings and defaults, resolved into the plan, the recipe and the cadence of one run."""

from dataclasses import replace

from truetune.distributed.process_group import Ranks
from truetune.errors import InputError, PrivacyError
from truetune.privacy.accounting import check_delta, default_delta
from truetune.privacy.census import Census
from truetune.privacy.ledger import Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.settings.groups import (
    CheckpointSettings,
    OptimizerSettings,
    OutputSettings,
    StepSettings,
)
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.intervals import Interval, Intervals
from truetune.training.optim.build import OptimizerConfig
from truetune.training.samplers import (
    BatchSampler,
    PoissonSampler,
    ShuffleSampler,
    count_of,
    share_of,
)
from truetune.training.setup import defaults
from truetune.training.terminal import Log


def shuffle_sampler(steps: StepSettings, records: int, ranks: Ranks, log: Log) -> ShuffleSampler:
    size = _batch_size(defaults.batch_size(steps, records, False, ranks.world_size), records, log)
    order = steps.seed, steps.order_seed, steps.dataloader_drop_last
    sampler = ShuffleSampler(records, size, steps.fixed_steps or 0, *order)
    epochs = steps.num_train_epochs or defaults.epochs(records, size, False)
    return sampler if steps.fixed_steps else sampler.lasting(epochs)


def poisson_sampler(
    settings: RunSettings, census: Census, units: int, ranks: Ranks, start: ResumePoint, log: Log
) -> PoissonSampler:
    """A collective. The rate, the divisor, the steps and delta all come from the census."""
    steps, privacy, count = settings.steps, settings.privacy, census.count
    size = _batch_size(defaults.batch_size(steps, count, True, ranks.world_size), count, log)
    epochs = steps.num_train_epochs or defaults.epochs(count, size, True)
    length = steps.fixed_steps or PoissonSampler.steps_in(epochs, count, size)
    rate, delta = size / count, privacy.target_delta or default_delta(count)
    check_delta(delta, length)
    counted = Ledger(censuses=(census.charge,) if census.charge else ())
    noise = privacy.noise_multiplier
    if noise is None:
        assert privacy.target_epsilon
        _require_budget_left(counted, privacy.target_epsilon, delta)
        noise = counted.noise_for(privacy.target_epsilon, rate, length, delta)
    norm = privacy.per_example_max_grad_norm or defaults.CLIPPING_NORM
    mechanism = Mechanism(rate, size, noise, norm, privacy.clipping or "flat")
    seed = privacy.insecure_privacy_seed
    key = SecretKey.shared(ranks.broadcast) if seed is None else SecretKey.insecure(seed)
    taken, spent = min(start.step, length), start.spent.joined(counted)
    sampler = PoissonSampler(mechanism, census, units, length, delta, key, taken, spent)
    if privacy.target_epsilon and not key.is_insecure:
        sampler = _within_target(sampler, privacy.target_epsilon, log)
    # Machines may round differently, and all must add the same noise.
    return replace(sampler, mechanism=ranks.broadcast(sampler.mechanism))


def _batch_size(asked: int, records: int, log: Log) -> int:
    if asked > records:
        log(
            f"The batch asked for ({asked:,}) is larger than the data ({records:,} records), "
            "so each step takes every record."
        )
    return min(asked, records)


def _within_target(sampler: PoissonSampler, target: float, log: Log) -> PoissonSampler:
    """Steps that were stored and are now taken again count twice, so the rest need more noise."""
    if sampler.epsilon_after(sampler.steps) <= target:
        return sampler
    _require_budget_left(sampler.spent, target, sampler.delta)
    left = sampler.steps - sampler.start
    noise = sampler.spent.noise_for(target, sampler.mechanism.sample_rate, left, sampler.delta)
    log(f"The ledger holds {sampler.spent.steps} steps, so the rest get a noise of {noise:g}.")
    return replace(sampler, mechanism=replace(sampler.mechanism, noise_multiplier=noise))


def _require_budget_left(spent: Ledger, target: float, delta: float) -> None:
    if (epsilon := spent.epsilon(delta)) > 0.999 * target:
        raise PrivacyError(
            f"The census and the {spent.steps} steps whose results were stored have spent epsilon "
            f"{epsilon:.3f}, which leaves nothing of {target:g}. Raise --target_epsilon."
        )


def choose_optimizer_config(
    settings: OptimizerSettings, sampler: BatchSampler, adaptive_rate: float
) -> OptimizerConfig:
    """`adaptive_rate` is the default learning rate for AdamW and Adafactor."""
    clipping_norm = sampler.mechanism.max_grad_norm if isinstance(sampler, PoissonSampler) else None
    private = clipping_norm is not None
    name = settings.optim.partition("_")[0]
    usual_rate = defaults.sgd_learning_rate(clipping_norm) if name == "sgd" else adaptive_rate
    warmup = count_of(settings.warmup_steps, sampler.steps)
    # A noisy gradient's norm is nearly all noise, so clipping it would only shrink every step.
    usual_norm = 0.0 if private else 1.0
    max_grad_norm = usual_norm if settings.max_grad_norm is None else settings.max_grad_norm
    return OptimizerConfig(
        optimizer=name,
        learning_rate=settings.learning_rate or usual_rate,
        schedule=settings.lr_scheduler_type or ("constant" if private else "linear"),
        warmup_steps=warmup or share_of(settings.warmup_ratio, sampler.steps),
        weight_decay=settings.weight_decay,
        betas=(settings.adam_beta1, settings.adam_beta2),
        adam_epsilon=settings.adam_epsilon,
        max_grad_norm=max_grad_norm or None,
    )


def corrected_for_noise(optimizer_config: OptimizerConfig, mechanism: Mechanism) -> OptimizerConfig:
    if optimizer_config.optimizer != "adamw":
        raise InputError(
            f"--noise_corrected_adam does not go with --optim {optimizer_config.optimizer}."
        )
    if optimizer_config.max_grad_norm:
        raise InputError(
            "--noise_corrected_adam must know the size of the noise, which --max_grad_norm would "
            "change. Set that to 0."
        )
    return replace(
        optimizer_config, known_noise=mechanism.noise_std / mechanism.expected_batch_size
    )


def choose_intervals(output: OutputSettings, saving: CheckpointSettings, steps: int) -> Intervals:
    evaluate_every = count_of(output.eval_steps or output.logging_steps or 0.1, steps)
    # Choosing the best model saves at each evaluation. The best one outlasts any limit.
    only_chooses = output.load_best_model_at_end and saving.saves == "no"
    return Intervals(
        log_every=count_of(output.logging_steps or 0.02, steps),
        evaluates=Interval(output.evaluates, evaluate_every),
        saves=Interval(saving.saves, count_of(saving.save_steps or 500, steps)),
        checkpoints_kept=saving.save_total_limit or (1 if only_chooses else None),
    )
