"""A prepared run in a few lines, with every choice that the user did not make marked."""

from collections.abc import Iterator, Sequence

from truetune.backend.parameters import trainable
from truetune.distributed.mesh import Mesh
from truetune.models.head import output_layer
from truetune.models.objectives.preference_loss import PreferenceLosses
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.quantised import count_weights
from truetune.privacy.caveats import notes_on_ancestors
from truetune.privacy.head import fewest_units
from truetune.settings.distributed import Sharding
from truetune.settings.options import AUTO
from truetune.settings.train import RunSettings
from truetune.training.integrations import reporters_of
from truetune.training.private.plan import PrivacyPlan
from truetune.training.run import Row, Run
from truetune.training.setup import defaults


def described(run: Run, data_rows: Sequence[Row] = ()) -> tuple[Row, ...]:
    settings = run.settings
    rows = [*_model_rows(run, settings), *data_rows, *_weight_rows(run), *_head_rows(run)]
    rows += _step_rows(run, settings) if run.sampler.steps else ()
    if run.privacy:
        return (*rows, *_privacy_rows(run, run.privacy))
    return (*rows, ("privacy", "none; --target_epsilon turns it on"))


def summary(run: Run) -> list[str]:
    return [f"  {name:<15}{value}" for name, value in run.described] + list(_cautions(run))


def marked(text: str, *given: object) -> str:
    return text if any(value is not None for value in given) else f"{text} (chosen)"


def _model_rows(run: Run, settings: RunSettings) -> Iterator[Row]:
    trained = sum(weight.numel() for weight in trainable(run.model).values())
    total, quantised = count_weights(run.model)
    how = f"LoRA of rank {settings.lora.lora_r}, " if settings.lora.use_peft else ""
    how = "biases, " if settings.model.bias_only else how
    how = "embeddings frozen, " if settings.recipe.freeze_embeddings and not how else how
    if not run.sampler.steps and (layer := output_layer(run.model)):
        how, trained = "the head alone, ", sum(each.numel() for each in layer.parameters())
    where = f"in {settings.model.precision} on {run.train.device}"
    task = f", {run.task_info.task.title}" if run.task_info else ""
    yield "model", settings.model.model_name_or_path + task
    yield "trained", f"{how}{trained:,} of {total:,} weights, {where}"
    if settings.model.load_in_4bit:
        yield "in 4 bits", f"{quantised / total:.1%} of the weights"
    if isinstance(run.losses_of, TaskLosses) and run.losses_of.balancing_weight:
        yield "router loss", f"{run.losses_of.balancing_weight:g} x each example's own"
    if isinstance(run.losses_of, PreferenceLosses):
        yield "loss", marked(f"DPO, with beta {run.losses_of.beta:g}", settings.recipe.beta)
    if run.mesh.ranks.world_size > 1 or settings.distributed.sharding:
        yield "ranks", _ranks_in_words(run.mesh, settings.distributed.sharding)


def _weight_rows(run: Run) -> Iterator[Row]:
    losses, info = run.losses_of, run.task_info
    if isinstance(losses, TaskLosses) and losses.class_weights and info and info.labels:
        pairs = zip(info.labels, losses.class_weights, strict=True)
        text = ", ".join(f"{label} {weight:.4g}" for label, weight in pairs)
        if run.settings.recipe.balances_classes:
            text += " (balanced by the census)" if run.privacy else " (balanced)"
        yield "class weights", text


def _head_rows(run: Run) -> Iterator[Row]:
    if run.privacy and (head := run.privacy.head):
        alone = run.privacy.spent.epsilon(run.privacy.delta)
        noise = f"noise {head.charge.noise_multiplier:g} x the bound"
        yield "private head", f"{noise}, which with the census spends epsilon {alone:.3f}"


def _ranks_in_words(mesh: Mesh, sharding: Sharding | None) -> str:
    if sharding is None:
        return f"{mesh.ranks.world_size}, each with a copy of the model"
    offloaded = ", offloaded to the CPU" if sharding.offloads else ""
    over = mesh.ranks.local_world_size if sharding.within_nodes else mesh.ranks.world_size
    return f"{mesh.ranks.world_size}, with the model sharded over {over}{offloaded}"


def _step_rows(run: Run, settings: RunSettings) -> Iterator[Row]:
    sampler, steps = run.sampler, settings.steps
    size = marked(
        f"{sampler.batch_size:,}{' on average' if run.privacy else ''}",
        steps.global_batch_size,
        steps.per_device_train_batch_size,
        steps.gradient_accumulation_steps,
    )
    limit = run.train.limit
    most = (
        f"{limit.examples} examples or {limit.tokens:,} tokens" if limit.tokens else limit.examples
    )
    most = "what fits" if steps.per_device_train_batch_size is AUTO else most
    yield "batch size", f"{size}, up to {most} in a forward pass"
    length = f"{sampler.steps:,}, or {sampler.epochs_after(sampler.steps):.3g} epochs"
    yield "steps", marked(length, steps.fixed_steps, steps.num_train_epochs)
    config, optimizer = run.optimizer_config, settings.optimizer
    parts = [config.optimizer]
    if config.optimizer == "adamw" and config.betas[0] != defaults.MOMENTUM:
        parts.append(f"beta1 {config.betas[0]:g}")
    parts.append(f"weight decay {config.weight_decay:g}")
    if config.max_grad_norm:
        parts.append(f"step clipped to {config.max_grad_norm:g}")
    if optimizer.average_weights:
        parts.append("weights averaged")
    yield "optimizer", ", ".join(parts)
    yield "learning rate", marked(f"{config.learning_rate:g}", optimizer.learning_rate)
    warmup = f", {config.warmup_steps} steps of warm-up" if config.warmup_steps else ""
    yield "schedule", marked(config.schedule, optimizer.lr_scheduler_type) + warmup
    if (output := settings.output).load_best_model_at_end:
        best = f"{'highest' if output.prefers_greater else 'lowest'} {output.best_metric}"
        interval = run.intervals.evaluates
        when = f"every {interval.steps:,} steps" if interval.strategy == "steps" else "every epoch"
        yield "weights kept", f"those with the {best}, measured {when}"


def _privacy_rows(run: Run, plan: PrivacyPlan) -> Iterator[Row]:
    mechanism, privacy, unit = plan.mechanism, run.settings.privacy, run.unit.kind
    yield "protects", run.unit.in_words
    if plan.census.count_is_public:
        source = "treated as public"
    elif run.mesh.ranks.is_simulated:
        source = "exactly; the run will use a noised count, so its steps may differ a little"
    else:
        source = "by the census, which adds noise"
    yield f"{unit}s", f"{plan.census.count:,}, {source}"
    norm = f"{mechanism.max_grad_norm:g} a {unit}, {mechanism.clipping.replace('_', ' ')}"
    if plan.head and run.settings.leaves_clipping_open:
        norm = f"above most {unit}s' gradients, measured with noise after the head"
    if plan.steps:
        yield "clipping norm", marked(norm, privacy.per_example_max_grad_norm)
        noise = f"{mechanism.noise_multiplier:g} x the norm"
        yield "noise", marked(noise, privacy.noise_multiplier)
    yield "delta", marked(f"{plan.delta:g}", privacy.target_delta)
    epsilon = f"{plan.epsilon_after(plan.steps):.3f}"
    if len(run.history.undeclared) > 1:
        epsilon += f", and {run.history.ledger.epsilon(plan.delta):.3f} with the earlier runs"
    yield "epsilon", epsilon


def _cautions(run: Run) -> Iterator[str]:
    if (plan := run.privacy) is None:
        return
    units = len(run.train)
    yield from notes_on_ancestors(run.history)
    yield from run.privacy_notes
    if reporters := reporters_of(run.settings.output):
        yield (
            f"Epsilon does not cover what is sent to {', '.join(reporters)}: losses, norms and "
            "scores carry no noise. Guard them like the data."
        )
    if plan.census.count_is_public and not 0.5 <= units / plan.census.count <= 2:
        yield (
            f"--num_records is far from the true {units:,}, so a step will hold about "
            f"{units * plan.mechanism.sample_rate:,.0f} {run.unit.kind}s."
        )
    if plan.head and plan.census.count < fewest_units(plan.head.charge.noise_multiplier):
        yield f"With so few {run.unit.kind}s at this epsilon, the model will be mostly noise."
    if plan.key.is_insecure:
        yield "This run is NOT PRIVATE: whoever knows --insecure_privacy_seed can undo the noise."
    elif not plan.has_guarantee:
        yield "This run is NOT PRIVATE: it adds too little noise for any epsilon to hold."
    elif plan.delta * units >= 1:
        yield "Delta is 1 / records or more, which allows whole records to leak. Lower it."
