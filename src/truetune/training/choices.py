"""Settings and defaults, resolved into the plan, the recipe and the cadence of one run."""

from collections.abc import Callable

from truetune.privacy.accounting import default_delta
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.settings.groups import (
    OptimizerSettings,
    OutputSettings,
    PrivacySettings,
    StepSettings,
)
from truetune.training import defaults
from truetune.training.monitor import Cadence
from truetune.training.optimizer import Recipe
from truetune.training.plan import Plan, PoissonPlan, ShuffledPlan, count_of, share_of


def choose_plan(
    steps: StepSettings, privacy: PrivacySettings, records: int, say: Callable[[str], None]
) -> Plan:
    asked, _ = defaults.batch_sizes(steps, records, privacy.enabled)
    if asked > records:
        say(
            f"The batch asked for ({asked:,}) is larger than the data ({records:,} records), "
            "so each step takes every record."
        )
    size = min(asked, records)
    epochs = steps.num_train_epochs or defaults.epochs(records, size, privacy.enabled)
    if not privacy.enabled:
        count = steps.fixed_steps or ShuffledPlan.steps_in(epochs, records, size)
        return ShuffledPlan(records, size, count, steps.seed)
    count = steps.fixed_steps or PoissonPlan.steps_in(epochs, records, size)
    seed = privacy.insecure_privacy_seed
    key = SecretKey.fresh() if seed is None else SecretKey.insecure(seed)
    return PoissonPlan(_mechanism(privacy, records, size, count), key)


def _mechanism(privacy: PrivacySettings, records: int, size: int, steps: int) -> Mechanism:
    norm = privacy.per_example_max_grad_norm or defaults.CLIPPING_NORM
    delta = privacy.target_delta or default_delta(records)
    if privacy.noise_multiplier is not None:
        return Mechanism(records, size, steps, privacy.noise_multiplier, norm, delta)
    assert privacy.target_epsilon is not None
    return Mechanism.calibrated(
        records=records,
        expected_batch_size=size,
        steps=steps,
        target_epsilon=privacy.target_epsilon,
        max_grad_norm=norm,
        delta=delta,
    )


def choose_recipe(settings: OptimizerSettings, plan: Plan, adaptive_rate: float) -> Recipe:
    """`adaptive_rate` is the default learning rate for AdamW and Adafactor."""
    clipping_norm = plan.mechanism.max_grad_norm if isinstance(plan, PoissonPlan) else None
    private = clipping_norm is not None
    name = settings.optim.partition("_")[0]
    usual_rate = defaults.sgd_learning_rate(clipping_norm) if name == "sgd" else adaptive_rate
    warmup = count_of(settings.warmup_steps, plan.steps)
    # A noisy gradient's norm is nearly all noise, so clipping it would only shrink every step.
    usual_norm = 0.0 if private else 1.0
    max_grad_norm = usual_norm if settings.max_grad_norm is None else settings.max_grad_norm
    return Recipe(
        optimizer=name,
        learning_rate=settings.learning_rate or usual_rate,
        schedule=settings.lr_scheduler_type or ("constant" if private else "linear"),
        warmup_steps=warmup or share_of(settings.warmup_ratio, plan.steps),
        weight_decay=settings.weight_decay,
        betas=(settings.adam_beta1, settings.adam_beta2),
        adam_epsilon=settings.adam_epsilon,
        max_grad_norm=max_grad_norm or None,
    )


def choose_cadence(output: OutputSettings, steps: int) -> Cadence:
    evaluate_every = count_of(output.eval_steps or output.logging_steps or 0.1, steps)
    return Cadence(
        log_every=count_of(output.logging_steps or 0.02, steps),
        evaluate_every=evaluate_every if output.evaluates == "steps" else None,
        evaluate_each_epoch=output.evaluates == "epoch",
    )
