"""Settings and defaults, resolved into the plan, the recipe and the cadence of one run."""

from dataclasses import replace

from truetune.errors import InputError, PrivacyError
from truetune.privacy.accounting import default_delta, noise_for
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.ranks.group import Ranks
from truetune.settings.groups import (
    CheckpointSettings,
    OptimizerSettings,
    OutputSettings,
    PrivacySettings,
    StepSettings,
)
from truetune.training import defaults
from truetune.training.cadence import Cadence, Interval
from truetune.training.optimizer import Recipe
from truetune.training.plan import Plan, PoissonPlan, ShuffledPlan, count_of, share_of
from truetune.training.resuming import Start
from truetune.training.terminal import Say


def choose_plan(
    steps: StepSettings,
    privacy: PrivacySettings,
    records: int,
    ranks: Ranks,
    start: Start,
    say: Say,
) -> Plan:
    asked = defaults.batch_size(steps, records, privacy.enabled, ranks.count)
    if asked > records:
        say(
            f"The batch asked for ({asked:,}) is larger than the data ({records:,} records), "
            "so each step takes every record."
        )
    size = min(asked, records)
    epochs = steps.num_train_epochs or defaults.epochs(records, size, privacy.enabled)
    if not privacy.enabled:
        order = steps.seed, steps.order_seed, steps.dataloader_drop_last
        shuffled = ShuffledPlan(records, size, steps.fixed_steps or 0, *order)
        return shuffled if steps.fixed_steps else shuffled.lasting(epochs)
    count = steps.fixed_steps or PoissonPlan.steps_in(epochs, records, size)
    seed = privacy.insecure_privacy_seed
    key = SecretKey.shared(ranks.of_first) if seed is None else SecretKey.insecure(seed)
    delta, norm = privacy.target_delta or default_delta(records), privacy.per_example_max_grad_norm
    noise = privacy.noise_multiplier
    if noise is None:
        noise = noise_for(privacy.target_epsilon or 0, size / records, count, delta)
    clipping = privacy.clipping or "flat"
    mechanism = Mechanism(size / records, size, noise, norm or defaults.CLIPPING_NORM, clipping)
    plan = PoissonPlan(mechanism, records, count, delta, key, min(start.step, count), start.spent)
    if privacy.target_epsilon and start.spent.steps and not key.is_insecure:
        plan = _within_target(plan, privacy.target_epsilon, say)
    # Machines may round differently, and all must add the same noise.
    return replace(plan, mechanism=ranks.of_first(plan.mechanism))


def _within_target(plan: PoissonPlan, target: float, say: Say) -> PoissonPlan:
    """Steps that were stored and are now taken again count twice, so the rest need more noise."""
    if plan.epsilon_after(plan.steps) <= target:
        return plan
    spent, mechanism = plan.epsilon_after(plan.start), plan.mechanism
    if spent > 0.999 * target:
        raise PrivacyError(
            f"The {plan.spent.steps} steps whose results were stored have spent epsilon "
            f"{spent:.3f}, which leaves nothing of {target:g}. Raise --target_epsilon."
        )
    left = plan.steps - plan.start
    noise = noise_for(target, mechanism.sample_rate, left, plan.delta, plan.spent.phases)
    say(f"The ledger holds {plan.spent.steps} steps, so the rest get a noise of {noise:g}.")
    return replace(plan, mechanism=replace(mechanism, noise_multiplier=noise))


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


def corrected_for_noise(recipe: Recipe, mechanism: Mechanism) -> Recipe:
    if recipe.optimizer != "adamw":
        raise InputError(f"--noise_corrected_adam does not go with --optim {recipe.optimizer}.")
    if recipe.max_grad_norm:
        raise InputError(
            "--noise_corrected_adam must know the size of the noise, which --max_grad_norm would "
            "change. Set that to 0; in TrainingArguments it is 1 unless you do."
        )
    return replace(recipe, known_noise=mechanism.noise_std / mechanism.expected_batch_size)


def choose_cadence(output: OutputSettings, saving: CheckpointSettings, steps: int) -> Cadence:
    evaluate_every = count_of(output.eval_steps or output.logging_steps or 0.1, steps)
    return Cadence(
        log_every=count_of(output.logging_steps or 0.02, steps),
        evaluates=Interval(output.evaluates, evaluate_every),
        saves=Interval(saving.saves, count_of(saving.save_steps or 500, steps)),
        checkpoints_kept=saving.save_total_limit,
    )
