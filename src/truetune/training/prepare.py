"""Everything that comes before the first step. Bad input is found here, and nothing is written."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch import nn
from transformers import PreTrainedTokenizerBase

from truetune.data.columns import Columns
from truetune.data.store import Items
from truetune.data.tokens import made_up_item
from truetune.errors import InputError
from truetune.models.answering import Answering
from truetune.models.export import Usage
from truetune.models.load import position_limit
from truetune.models.losses import TaskLosses, unwrapped
from truetune.models.padding import depends_on_padding
from truetune.models.quantised import count_weights
from truetune.models.setup import Blueprint, set_up_model
from truetune.ranks.group import Ranks
from truetune.ranks.layout import Layout
from truetune.settings.groups import Precision
from truetune.settings.train import TrainSettings
from truetune.training import defaults
from truetune.training.cadence import Cadence
from truetune.training.checkpoints import Progress
from truetune.training.choices import choose_cadence, choose_plan, choose_recipe
from truetune.training.feed import Feed
from truetune.training.folder import check_usable
from truetune.training.optimizer import Recipe
from truetune.training.plan import Plan, PoissonPlan
from truetune.training.records import (
    LABELS_NOTE,
    Records,
    Say,
    choose_max_length,
)
from truetune.training.resuming import Start, binding_settings
from truetune.training.seeding import seeded


@dataclass(frozen=True)
class Run:
    """A run that is ready to start."""

    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    usage: Usage
    columns: Columns
    losses_of: TaskLosses
    precision: Precision
    train: Feed
    held_out: Feed | None
    plan: Plan
    recipe: Recipe
    cadence: Cadence
    folder: Path
    privacy_notes: tuple[str, ...]
    answering: Answering | None
    layout: Layout
    start: Start
    identity: Progress  # what its checkpoints say of it

    @property
    def is_private(self) -> bool:
        return isinstance(self.plan, PoissonPlan)


def prepare(
    settings: TrainSettings, say: Say, will_write: bool = True, ranks: Ranks | None = None
) -> Run:
    """A collective. Cheap things are checked first, so that no typo waits for a long download."""
    name, output, ranks = settings.model.model_name_or_path, settings.output, ranks or Ranks()
    start = Start.find(settings)
    if will_write:
        check_usable(output.output_dir, output.overwrite_output_dir or start.continues_folder, name)
    records = Records.read(settings.data)
    blueprint = Blueprint.read(name, records.kind)
    labels, reads_labels = settings.data.labels, False
    if blueprint.task == "classification" and labels is None:
        labels, reads_labels = records.labels(blueprint.config), True
    layout = Layout.of(ranks, settings.spread.sharding)
    with seeded(settings.steps.seed):
        model, losses_of = set_up_model(blueprint, labels, settings, layout, say)
    limit, usual = position_limit(model, blueprint.config), blueprint.tokenizer.model_max_length
    max_length = choose_max_length(settings.data.max_length, limit, usual, say)
    usage = Usage(blueprint.task, records.kind, max_length, labels, losses_of.quantised)
    train, held_out = _feeds(settings, records, blueprint, model, usage, layout, say)
    plan = choose_plan(settings.steps, settings.privacy, len(train), ranks, start, say)
    recipe = _recipe(settings, model, usage, plan)
    identity = _identity(settings, train, plan, recipe)
    if len({(str(other), step) for other, step in ranks.gathered((identity, start.step))}) > 1:
        raise InputError(
            "The ranks have different records, flags or checkpoints. Give every node the same "
            "command and files, and an --output_dir that they share."
        )
    start.require_same_run(identity, say)
    return Run(
        model=model,
        tokenizer=blueprint.tokenizer,
        usage=usage,
        columns=records.columns,
        losses_of=losses_of,
        precision=settings.model.precision,
        train=train,
        held_out=held_out,
        plan=plan,
        recipe=recipe,
        cadence=choose_cadence(output, settings.checkpoints, plan.steps),
        folder=output.output_dir,
        privacy_notes=(LABELS_NOTE,) if reads_labels and settings.privacy.enabled else (),
        answering=_answering(settings, usage),
        layout=layout,
        start=start,
        identity=identity,
    )


def _feeds(
    settings: TrainSettings,
    records: Records,
    blueprint: Blueprint,
    model: nn.Module,
    usage: Usage,
    layout: Layout,
    say: Say,
) -> tuple[Feed, Feed | None]:
    items, held_out = records.tokens(blueprint, usage.max_length, usage.labels, say)
    tokenizer, ranks = blueprint.tokenizer, layout.ranks
    _, size = defaults.batch_sizes(
        settings.steps, len(items), settings.privacy.enabled, ranks.count
    )
    _require_embeddings(items, blueprint, model)
    same_length = bool(ranks.most(depends_on_padding(model, tokenizer, usage.task, ranks.device)))
    if same_length:
        say("Padding changes this model's answers, so each forward pass holds one length.")
    filler, decodes = made_up_item(tokenizer, usage.task), usage.task == "seq2seq"
    train = Feed(items, size, tokenizer.pad_token_id, same_length, decodes, layout, filler)
    if held_out is None:
        return train, None
    items = held_out
    size = settings.output.per_device_eval_batch_size or size
    _require_embeddings(items, blueprint, model)
    return train, replace(train, items=items, micro_batch_size=size)


def _identity(settings: TrainSettings, train: Feed, plan: Plan, recipe: Recipe) -> Progress:
    must_match = binding_settings(settings, train.items, plan.batch_size)
    may_differ = {k.replace("_", " "): str(value) for k, value in asdict(recipe).items()}
    may_differ |= {"model": settings.model.model_name_or_path, "a last step of": str(plan.steps)}
    if isinstance(plan, PoissonPlan):
        may_differ["clipping norm"] = str(plan.mechanism.max_grad_norm)
        may_differ["noise"] = str(plan.mechanism.noise_multiplier)
    return Progress(plan.steps, {}, must_match, may_differ)


def _answering(settings: TrainSettings, usage: Usage) -> Answering | None:
    output = settings.output
    if not output.predict_with_generate:
        return None
    if usage.kind != "pairs":
        raise InputError("--predict_with_generate needs records with a prompt and a target.")
    return Answering(output.generation_max_length, output.generation_num_beams)


def _require_embeddings(items: Items, blueprint: Blueprint, model: nn.Module) -> None:
    rows = len(unwrapped(model).get_input_embeddings().weight)
    highest = max(blueprint.tokenizer.pad_token_id, items.highest_token)
    if highest >= rows:
        raise InputError(
            f"The tokenizer of {blueprint.name} gives token {highest}, but the model has only "
            f"{rows} embeddings. Save the model with its own tokenizer, or resize its embeddings."
        )


def _recipe(settings: TrainSettings, model: nn.Module, usage: Usage, plan: Plan) -> Recipe:
    weights, _ = count_weights(model)
    private, lora = settings.privacy.enabled, settings.lora.use_peft
    rate = defaults.adaptive_learning_rate(usage.task, private, lora, weights)
    recipe = choose_recipe(settings.optimizer, plan, rate)
    if recipe.warmup_steps and plan.steps == 1:
        raise InputError("A warm-up starts from a rate of 0, so a run of one step would not learn.")
    if recipe.schedule == "polynomial" and (
        recipe.learning_rate <= 1e-7 or recipe.warmup_steps >= plan.steps
    ):
        raise InputError(
            "The polynomial schedule needs a learning rate above 1e-7, where it ends, "
            "and a warm-up shorter than the run."
        )
    return recipe
