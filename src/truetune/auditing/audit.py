"""Trains once with canaries, and lets an attacker guess which of them were trained on."""

import math
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from truetune.auditing.canaries import HALF, Canary, CanaryDataset, PlantedLosses, random_item
from truetune.auditing.lower_bound import Bound, bound_from
from truetune.backend.parameters import trainable
from truetune.checking.preflight import preflight_check
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.tokenization.token_store import TokenStore
from truetune.distributed.mesh import full_tensor
from truetune.errors import InputError
from truetune.models.objectives.task_loss import TaskLosses, evaluating
from truetune.privacy.noise import add_noise
from truetune.privacy.randomness import SecretKey
from truetune.settings.privacy import PrivacySettings
from truetune.settings.train import TrainSettings
from truetune.training.batching.source import TokenDataset
from truetune.training.batching.user_level import UserLevelSource
from truetune.training.checkpoint.output_dir import make_run_folder
from truetune.training.hooks import TrainingHooks
from truetune.training.run import ModelBundle, Run
from truetune.training.samplers import BatchSampler
from truetune.training.setup.build import build_run
from truetune.training.setup.from_flags import prepare
from truetune.training.terminal import Terminal
from truetune.training.train import train

_FORCE = 100  # in clipping norms, so that a lack of clipping shows
_KNOWN_SEEDS = (0, 1, 42, 1234)
_MAX_PUSHED_VALUES = 1 << 18  # in a tensor, whose gradient is written out for each example
RIVALS = 200


@dataclass(frozen=True)
class Extraction:
    rank: int  # of the secret among RIVALS others, by the model's loss
    is_written: bool  # given its start, the model's likeliest tokens are the rest


@dataclass(frozen=True)
class AuditResult:
    """The fields have the names under which `audit.json` stores them."""

    claimed_epsilon: float
    delta: float
    gradient_canaries: Bound
    text_canaries: Bound
    secret_with_privacy: Extraction | None  # None for a classifier, which writes nothing
    secret_without_privacy: Extraction | None = None

    @property
    def refuted(self) -> bool:
        bounds = self.gradient_canaries, self.text_canaries
        return any(bound.epsilon > self.claimed_epsilon for bound in bounds)


class Attacker:
    """Sees every noisy gradient, as the guarantee allows, and tries known seeds."""

    def __init__(self, run: Run, weights: tuple[str, ...], coordinates: np.ndarray) -> None:
        seeds = {*_KNOWN_SEEDS, run.settings.steps.seed, run.settings.privacy.insecure_privacy_seed}
        self._keys = [SecretKey.insecure(seed) for seed in seeds if seed is not None]
        self._run, self._weights, self._coordinates = run, weights, torch.from_numpy(coordinates)
        self._sums = torch.zeros(1 + len(self._keys), len(coordinates), dtype=torch.float64)
        self.steps = 0

    def look(self, prefix: str = "") -> None:
        """Reads the noisy gradient before an update. It is a collective.

        Noise depends on a weight's name, so `prefix` is what a wrapper adds to the names.
        """
        self.steps += 1
        for name in self._weights:
            gradient = trainable(self._run.model)[name].grad
            assert gradient is not None
            seen = full_tensor(gradient.to(self._run.train.device)).cpu().flatten()
            self._sums[0] += seen[self._coordinates]
            for sums, key in zip(self._sums[1:], self._keys, strict=True):
                noise = torch.zeros_like(seen)
                add_noise({prefix + name: noise}, 1.0, key, self.steps)
                share = seen @ noise / (noise @ noise)  # whatever the gradient was scaled by since
                sums += (seen - share * noise)[self._coordinates]

    def scores(self) -> np.ndarray:
        """Returns the canaries' scores, minus the known-seed noise that fits them best."""
        return self._sums[self._sums.var(1).argmin()].numpy()


# Trains a run, lets the attacker look at each step, and gives the epsilon that it claims.
Training = Callable[[Run, Terminal, Attacker], float]


def train_through_loop(run: Run, terminal: Terminal, attacker: Attacker) -> float:
    """Trains with the loop of `truetune train` and `Trainer`."""
    assert run.privacy
    train(run, terminal, _Hooks(run, attacker))
    return run.privacy.epsilon_after(run.privacy.steps)


def audit(
    real: Run,
    terminal: Terminal,
    training: Training,
    *,
    count: int,
    secret_copies: int,
    confidence: float,
    compare_without_privacy: bool,
) -> AuditResult:
    """Plants `count` canaries of each kind, and trains. It is a collective, and keeps no model."""
    if _tokens_of(real).task.needs_reference:
        raise InputError(
            "An audit has no canaries for preferences. Audit the same flags on the chosen answers, "
            "with --target_column chosen."
        )
    seed = real.settings.privacy.insecure_privacy_seed
    if seed is None:
        seed = real.mesh.ranks.broadcast(secrets.randbits(128))
    draw = np.random.default_rng(seed)
    names = _weights_for(real, count)
    coordinates = draw.choice(trainable(real.model)[names[0]].numel(), count, replace=False)
    gradients_in, texts_in = draw.random((2, count)) < 0.5
    texts, secret = [random_item(real, draw) for _ in range(count)], random_item(real, draw)
    start = _tokens_of(real).task.prompt_of(secret)[:HALF]
    rivals = [random_item(real, draw, start) for _ in range(RIVALS)]
    canaries = [
        *map(Canary, [secret] * count, gradients_in.tolist(), coordinates.tolist()),
        *map(Canary, texts, texts_in.tolist()),
        *[Canary(secret)] * secret_copies,
    ]
    run, before = _with_canaries(canaries, real, terminal, names), _scores(real, texts)[:, 0]
    assert run.privacy
    if run.privacy.mechanism.clipping == "by_layer":
        reach = math.sqrt(len(names) / len(trainable(run.model)))
        terminal.log(
            f"By layer, a gradient canary reaches {reach:.0%} of the clipping norm, which lowers "
            "the bound that it can show."
        )
    attacker = Attacker(run, names, coordinates)
    with _discarding(run):
        claimed = training(run, terminal, attacker)
    delta, risk = run.privacy.delta, (1 - confidence) / 2
    result = AuditResult(
        claimed,
        delta,
        bound_from(attacker.scores(), gradients_in, delta, risk),
        bound_from(before - _scores(real, texts)[:, 0], texts_in, delta, risk),
        _extraction(real, [secret, *rivals]),
    )
    if not (compare_without_privacy and result.secret_with_privacy):
        return result
    terminal.log("Once more, without privacy.")
    ordinary = _without_privacy(real, run.sampler)
    run = _with_canaries([Canary(secret)] * secret_copies, ordinary, terminal)
    with _discarding(run):
        train(run, terminal, _Hooks(run))
    return replace(result, secret_without_privacy=_extraction(ordinary, [secret, *rivals]))


def _without_privacy(real: Run, sampler: BatchSampler) -> Run:
    """Loads the model again, for an ordinary run with the same steps and batch size."""
    assert isinstance(real.settings, TrainSettings)
    steps = replace(
        real.settings.steps, global_batch_size=sampler.batch_size, max_steps=sampler.steps
    )
    settings = replace(real.settings, privacy=PrivacySettings(), steps=steps)
    return prepare(settings, lambda _: None, False, real.mesh.ranks)


def _weights_for(run: Run, count: int) -> tuple[str, ...]:
    """Chooses the tensors that gradient canaries push, among those with a coordinate for each.

    One small matrix is enough for flat clipping. Per-layer clipping gives each tensor only its
    share of the norm, so the canaries then push many.
    """
    weights = trainable(run.model)
    sizes = {name: w.numel() for name, w in weights.items() if w.numel() >= count}
    if not sizes:
        most = max(weight.numel() for weight in weights.values())
        raise InputError(f"--canaries: the largest trained tensor has room for only {most:,}.")
    names = sorted(sizes, key=sizes.__getitem__)
    if run.settings.privacy.clipping == "by_layer":
        return tuple(name for name in names if sizes[name] <= _MAX_PUSHED_VALUES) or (names[0],)
    return (next((name for name in names if weights[name].ndim > 1), names[0]),)


def _tokens_of(run: Run) -> TokenDataset:
    source = run.train.source
    tokens = source.tokens if isinstance(source, UserLevelSource) else source
    assert isinstance(tokens, TokenDataset)
    return tokens


def _with_canaries(
    canaries: Sequence[Canary], real: Run, terminal: Terminal, weights: tuple[str, ...] = ()
) -> Run:
    """Builds the run again with the canaries, in a folder that is not for release."""
    source: Any = CanaryDataset.among(_tokens_of(real), canaries)
    if isinstance(real.train.source, UserLevelSource):
        source = replace(real.train.source, tokens=source)
    scratch = real.run_folder / "audited"
    output = replace(real.settings.output, output_dir=scratch / "model", run_dir=scratch / "run")
    real.mesh.ranks.on_first(lambda: make_run_folder(real.settings.output))
    census = real.checkpoint_meta.census
    if census is not None:  # Every canary is among the records, whether it counts or not.
        census = replace(census, count=census.count + len(canaries))
    bundle = ModelBundle(**{each.name: getattr(real, each.name) for each in fields(ModelBundle)})
    loader, settings = replace(real.train, source=source), replace(real.settings, output=output)
    run = build_run(bundle, loader, settings, real.start, real.unit, terminal.log, census)
    if run.privacy is None:
        return run
    losses_of: Any = PlantedLosses(
        run.losses_of, weights, _FORCE * run.privacy.mechanism.max_grad_norm
    )
    return preflight_check(replace(run, losses_of=losses_of), terminal.log)


@contextmanager
def _discarding(run: Run) -> Iterator[None]:
    try:
        yield
    finally:
        if run.mesh.ranks.is_first:
            shutil.rmtree(run.folder.parent, ignore_errors=True)


class _Hooks(TrainingHooks):
    """Shows each noisy gradient to the attacker, if there is one, and generates no samples."""

    def __init__(self, run: Run, attacker: Attacker | None = None) -> None:
        super().__init__(run)
        self._attacker = attacker

    def samples(self) -> Sequence[Any]:
        return ()

    @contextmanager
    def updating(self) -> Iterator[None]:
        if self._attacker:
            self._attacker.look()
        yield


def _scores(run: Run, items: Sequence[TokenizedExample]) -> np.ndarray:
    """Returns [items, 2]: the loss, and 1 if every target is the model's likeliest token."""
    loader = replace(run.train, source=replace(_tokens_of(run), items=TokenStore.of(items)))
    losses_of, found = run.losses_of, np.zeros((len(items), 2))
    assert isinstance(losses_of, TaskLosses)
    with evaluating(run.model):
        for batch in loader.micro_batches(range(len(items))):
            logits = losses_of.logits(run.model, batch.tensors)
            targets = losses_of.task.targets(batch.tensors)
            is_right = (losses_of.task.predictions(logits) == targets) | (targets == IGNORE_INDEX)
            is_written = is_right.view(len(logits), -1).all(1)
            both = torch.stack([losses_of.of_logits(logits, batch.tensors), is_written], 1)
            found[list(batch.records)] = both[: len(batch.records)].cpu().numpy()
    return np.sum(run.mesh.ranks.all_gather(found), 0)


def _extraction(run: Run, secrets: Sequence[TokenizedExample]) -> Extraction | None:
    if not _tokens_of(run).task.generates:
        return None
    losses, are_written = _scores(run, secrets).T
    return Extraction(1 + int((losses[1:] < losses[0]).sum()), bool(are_written[0]))
