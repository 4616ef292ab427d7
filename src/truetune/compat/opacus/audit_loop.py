"""Trains the run of `truetune audit --privacy_engine` in a loop like an Opacus user's."""

import itertools
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from truetune.auditing.audit import Attacker
from truetune.auditing.canaries import CanaryDataset, PlantedLosses
from truetune.backend.batch import Batch
from truetune.backend.parameters import trainable
from truetune.compat.opacus.data_loader import BatchMemoryManager
from truetune.compat.opacus.distributed import without_ddp
from truetune.compat.opacus.engine import PrivacyEngine
from truetune.models.fsdp import with_root
from truetune.models.objectives.task_loss import TaskLosses
from truetune.training.optim.build import build_optimizer, build_schedule
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.private.plan import PrivacyPlan
from truetune.training.run import Run
from truetune.training.terminal import Terminal


class _ModelWithLoss(nn.Module):
    """A loss with an autograd function of its own can be replayed only inside a module."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        planted: Any = run.losses_of
        assert isinstance(planted, PlantedLosses)
        assert isinstance(planted.task_losses, TaskLosses)
        # A user's loop calls the model's own output layer, not the fused one.
        losses_of = replace(planted, task_losses=replace(planted.task_losses, head=None))
        self.losses_of = partial(losses_of, run.model)
        self.root = with_root(run.model)

    def forward(self, batch: Batch) -> Tensor:
        return self.losses_of(batch).mean()


def train_through_engine(run: Run, terminal: Terminal, attacker: Attacker) -> float:
    """A collective. The engine draws, clips, noises and accounts, and its epsilon is returned."""
    plan = run.privacy
    assert plan
    engine = PrivacyEngine(gradient_method=run.settings.privacy.gradient_method)
    original = build_optimizer(run.model, run.optimizer_config)
    schedule = build_schedule(original, run.optimizer_config, plan.steps)
    average = WeightAverage(run.model, run.settings.optimizer.average_weights)
    model, optimizer, loader = _made_private(engine, run, plan, original)
    terminal.log(
        f"Through PrivacyEngine: {plan.steps:,} steps, each drawing 1 in {len(loader):,} records, "
        f"with a noise multiplier of {optimizer.noise_multiplier:.3f}."
    )
    name = next(name for name, part in without_ddp(model).named_modules() if part is run.model)
    # The attacker counts the steps too, so that one which the accountant missed is still seen.
    original.register_step_pre_hook(lambda *_: attacker.look(prefix=f"{name}."))
    manager = BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=run.train.limit.examples, optimizer=optimizer
    )
    try:
        with manager as batches:
            for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
                taken = attacker.steps
                model(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                if attacker.steps > taken:
                    schedule.step()
                    average.add_step(attacker.steps)
                if attacker.steps == plan.steps:
                    break
    finally:
        model.remove_hooks()
    average.settle()
    return engine.get_epsilon(plan.delta)


def _made_private(
    engine: PrivacyEngine, run: Run, plan: PrivacyPlan, optimizer: Optimizer
) -> tuple[Any, ...]:
    module: nn.Module = _ModelWithLoss(run)
    if run.mesh.ranks.world_size > 1 and run.mesh.shards is None:
        module = DistributedDataParallel(module)
    loader, privacy = _loader(run), run.settings.privacy
    norm, tensors = plan.mechanism.max_grad_norm, len(trainable(module))
    options: dict[str, Any] = {"module": module, "optimizer": optimizer, "max_grad_norm": norm}
    if plan.mechanism.clipping == "by_layer":
        options |= {"clipping": "per_layer", "max_grad_norm": [norm / tensors**0.5] * tensors}
    if privacy.target_epsilon is None:
        noise = plan.mechanism.noise_multiplier
        return engine.make_private(data_loader=loader, noise_multiplier=noise, **options)
    options["epochs"] = Fraction(plan.steps, len(loader))  # A float could round up to another step.
    return engine.make_private_with_epsilon(
        data_loader=loader,
        target_epsilon=privacy.target_epsilon,
        target_delta=plan.delta,
        **options,
    )


def _loader(run: Run) -> DataLoader[Any]:
    """The engine's rate is one over the loader's length, which is made to fit the run's rate."""
    source = run.train.source
    assert isinstance(source, CanaryDataset)
    records: Any = range(len(run.train))
    batches = max(round(len(records) / run.sampler.batch_size), 1)
    return DataLoader(
        records,
        batch_size=-(-len(records) // batches),
        collate_fn=lambda numbers: source.batch_of(numbers).on(run.train.device).tensors,
    )
