"""Builds a run from settings, a model and its records, wherever those came from."""

from dataclasses import asdict, replace
from pathlib import Path

from torch import nn

from truetune.backend.batch import LossesOf
from truetune.errors import InputError
from truetune.models.objectives.preference_loss import PreferenceLosses
from truetune.models.quantised import count_weights
from truetune.models.source import is_commit, loaded_commit, recorded_sources
from truetune.privacy.census import Census
from truetune.privacy.model_folder import weights_revision
from truetune.privacy.unit import Unit
from truetune.settings.groups import CheckpointSettings, OutputSettings
from truetune.settings.train import RunSettings
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.checkpoint.resume import (
    CLIPPING_NORM,
    DROPOUT,
    LAST_STEP,
    CheckpointMeta,
    ResumePoint,
    binding_settings,
)
from truetune.training.optim.build import OptimizerConfig
from truetune.training.private.census import census_of_count
from truetune.training.private.history import base_name_of, history_after, public_name
from truetune.training.private.plan import PoissonSampler, PrivacyPlan
from truetune.training.run import Interval, Intervals, ModelBundle, Run
from truetune.training.samplers import BatchSampler, count_of, share_of
from truetune.training.setup import defaults, recipe
from truetune.training.setup.sampling import privacy_plan, shuffle_sampler
from truetune.training.terminal import Log


def build_run(
    bundle: ModelBundle,
    train: MicroBatchLoader,
    settings: RunSettings,
    start: ResumePoint,
    unit: Unit,
    log: Log,
    census: Census | None = None,
) -> Run:
    """A collective. A private run takes its census here, unless its labels needed one sooner."""
    model, ranks, plan = bundle.model, bundle.mesh.ranks, None
    if settings.recipe.beta and not isinstance(bundle.losses_of, PreferenceLosses):
        raise InputError("--beta is for preference tuning, which this run is not. Remove it.")
    if settings.privacy.enabled:
        census = census or census_of_count(len(train), settings, start, ranks)
        if start.meta is None:
            census = recipe.census_for_the_plan(census, bundle, train, settings)
        plan = privacy_plan(bundle, settings, census, start, log)
        sampler: BatchSampler = PoissonSampler(plan, len(train))
    else:
        sampler = shuffle_sampler(settings.steps, len(train), ranks, log)
    config = _optimizer_config(settings, bundle, sampler.steps, plan)
    meta = _checkpoint_meta(settings, bundle.losses_of, train, sampler, config, plan)
    commits = [source and source.commit for source in recorded_sources(model)]
    if len(set(ranks.all_gather(str((meta, start.step, commits))))) > 1:
        raise InputError(
            "The ranks have different records, flags or checkpoints. Give every node the same "
            "command and files, and an --output_dir that they share."
        )
    _check_resuming(start, meta, log)
    ranks.on_first(lambda: _require_same_revision(model, settings, start))
    history = ranks.on_first(lambda: history_after(model, settings, plan, start, unit, log))
    meta = replace(meta, census=census, history=history, began_in_format_1=start.began_in_format_1)
    run = Run(
        **vars(bundle),
        settings=settings,
        train=train,
        sampler=sampler,
        privacy=plan,
        optimizer_config=config,
        intervals=_intervals(settings.output, settings.checkpoints, sampler.steps),
        start=start,
        checkpoint_meta=meta,
        unit=unit,
        privacy_notes=_notes_on_adapters(model) if plan else (),
    )
    if not sampler.steps:
        log(
            "The private head takes the whole budget, so there are no steps, and their options "
            "have no effect. --num_train_epochs or --max_steps would add steps."
        )
    if request := run.budget_request:
        after = request.granted()
        log(f"With this run, {request.path} holds epsilon {after.spent:.3f} of {after.epsilon:g}.")
    return run


def _optimizer_config(
    settings: RunSettings, bundle: ModelBundle, steps: int, plan: PrivacyPlan | None
) -> OptimizerConfig:
    weights, _ = count_weights(bundle.model)
    task = bundle.task_info.task if bundle.task_info else None
    rate = defaults.adaptive_learning_rate(task, settings, weights)
    asked, name = settings.optimizer, settings.optimizer.optim.partition("_")[0]
    schedule, beta1 = "constant" if plan else "linear", defaults.MOMENTUM
    if plan and recipe.sets_the_optimizer(bundle, settings, plan.start):
        rate = recipe.learning_rate(bundle, settings, plan.mechanism, steps, rate)
        schedule, beta1 = "linear", recipe.momentum(steps)
    if name == "sgd":
        rate = defaults.sgd_learning_rate(plan.mechanism.max_grad_norm if plan else None)
    # A noisy gradient's norm is nearly all noise, so clipping it would only shrink every step.
    usual_norm = 0.0 if plan else 1.0
    max_grad_norm = usual_norm if asked.max_grad_norm is None else asked.max_grad_norm
    config = OptimizerConfig(
        optimizer=name,
        learning_rate=asked.learning_rate or rate,
        schedule=asked.lr_scheduler_type or schedule,
        warmup_steps=count_of(asked.warmup_steps, steps) or share_of(asked.warmup_ratio, steps),
        weight_decay=asked.weight_decay,
        betas=(beta1 if asked.adam_beta1 is None else asked.adam_beta1, asked.adam_beta2),
        adam_epsilon=asked.adam_epsilon,
        max_grad_norm=max_grad_norm or None,
    )
    if config.warmup_steps and steps == 1:
        raise InputError("A warm-up starts from a rate of 0, so a run of one step would not learn.")
    if config.schedule == "polynomial" and (
        config.learning_rate <= 1e-7 or config.warmup_steps >= steps > 0
    ):
        raise InputError(
            "The polynomial schedule needs a learning rate above 1e-7, where it ends, "
            "and a warm-up shorter than the run."
        )
    return config


def _intervals(output: OutputSettings, saving: CheckpointSettings, steps: int) -> Intervals:
    evaluate_every = count_of(output.eval_steps or output.logging_steps or 0.1, steps)
    # Choosing the best model saves at each evaluation. The best one outlasts any limit.
    only_chooses = output.load_best_model_at_end and saving.saves == "no"
    return Intervals(
        log_every=count_of(output.logging_steps or 0.02, steps),
        evaluates=Interval(output.evaluates, evaluate_every),
        saves=Interval(saving.saves, count_of(saving.save_steps or 500, steps)),
        checkpoints_kept=saving.save_total_limit or (1 if only_chooses else None),
    )


def _checkpoint_meta(
    settings: RunSettings,
    losses_of: LossesOf,
    train: MicroBatchLoader,
    sampler: BatchSampler,
    config: OptimizerConfig,
    plan: PrivacyPlan | None,
) -> CheckpointMeta:
    records = f"{len(train)} with the hash {train.source.fingerprint}"
    must_match = binding_settings(settings, records, sampler.batch_size)
    may_differ = {k.replace("_", " "): str(value) for k, value in asdict(config).items()}
    may_differ["model"] = settings.model.model_name_or_path
    may_differ[DROPOUT] = "off" if settings.model.disable_dropout else "on"
    if isinstance(losses_of, PreferenceLosses):
        may_differ["beta"] = str(losses_of.beta)
    may_differ[LAST_STEP] = str(sampler.steps)
    if plan:
        may_differ[CLIPPING_NORM] = str(plan.mechanism.max_grad_norm)
        may_differ["clipping"] = plan.mechanism.clipping
        may_differ["noise"] = str(plan.mechanism.noise_multiplier)
    return CheckpointMeta(sampler.steps, {}, must_match, may_differ)


def _check_resuming(start: ResumePoint, ours: CheckpointMeta, log: Log) -> None:
    if start.meta is None:
        return
    start.require_same_run(ours.must_match)
    if start.step > ours.step:
        raise InputError(
            f"{start.checkpoint} is past this run's last step, {ours.step}. "
            "Raise --max_steps or --num_train_epochs."
        )
    if start.meta.must_match.get("--noise_corrected_adam"):
        log("The checkpoint had --noise_corrected_adam; from here on it is plain AdamW.")
    for name, value in ours.may_differ.items():
        if (old := start.meta.may_differ.get(name, value)) != value:
            log(f"The checkpoint had {name} {old}; from here on it is {value}.")
    log(f"Resuming after step {start.step}, from {start.checkpoint}.")


def _require_same_revision(model: nn.Module, settings: RunSettings, start: ResumePoint) -> None:
    name = base_name_of(model, settings)
    commit = loaded_commit(model, name)
    if commit and (earlier := commit_to_resume(start, name)) not in (None, commit):
        raise InputError(
            f"{start.checkpoint} was trained from {name} at the revision {earlier}, and this "
            f"run loaded {commit}. Give that revision, or start a new run."
        )


def commit_to_resume(start: ResumePoint, name: str) -> str | None:
    """Returns the commit of the Hub model `name` that the checkpoint's run began from."""
    runs = start.meta.history.runs if start.meta else ()
    is_known = runs and runs[-1].base_model == name and is_commit(runs[-1].revision)
    return runs[-1].revision if is_known else None


def _notes_on_adapters(model: nn.Module) -> tuple[str, ...]:
    """The statement's base model is the one beneath stored adapters, so a note names those."""
    if (adapters := recorded_sources(model)[1]) is None:
        return ()
    revision = adapters.commit or weights_revision(Path(adapters.name))
    return (f"Training began from the adapters {public_name(adapters.name)} ({revision}).",)
