"""Fits a linear head on frozen features, privately and with nothing to tune.

The features are centred and whitened by noised moments, and the head then takes a few steps of
gradient descent over all units. The records are read only inside `NoisySums.release`, by functions
that treat each row alone. Every choice follows from what was released before it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.privacy.noisy_sums import NoisySums, OuterProducts

Link = Literal["softmax", "sigmoid", "identity"]

# Shares of the head's budget. What they leave goes to the steps of gradient descent.
_SMALL, _CENTRE, _MOMENTS = 0.01, 0.03, 0.08
_OCTAVES = torch.arange(-40.0, 41.0, device="cpu")
_STANDS_OUT = 5 * math.sqrt(3)  # five deviations of the noise in three octaves
_TEMPERATURES = 2 ** (torch.arange(-4.0, 5.0, device="cpu") / 2)
_BIAS_FEATURE = 0.1  # beside whitened features with a norm of about 1
_CLIPPING_NORM = {"softmax": 0.4, "sigmoid": 0.7, "identity": 1.0}
_LOGIT_NOISE = 0.2  # The steps are as long as leaves this in each logit, times log(classes).
_LEAST_DIMENSION = 12  # Noise hides the spectrum, but real features fill at least this many.
_FEWEST_STEPS, _MOST_STEPS, _MOMENTUM = 6, 32, 0.5


@dataclass(frozen=True)
class Features:
    """Some units' rows. A unit has several if it is a user, or if each word has a label."""

    values: Tensor  # [units, rows, width]
    targets: Tensor  # [units, rows] of classes, or [units, rows, outputs]
    is_row: Tensor  # [units, rows]; false for padding

    @property
    def row_weights(self) -> Tensor:
        """[units, rows, 1]. Each unit's add up to 1."""
        return (self.is_row / self.is_row.sum(1, keepdim=True).clamp(min=1))[..., None]


class Head(NamedTuple):
    weight: Tensor  # [outputs, width]
    bias: Tensor | None


OfRows = Callable[[Features], Tensor]  # [units, rows, size]


class _Statistics:
    """Noised means over the units, of each one's own mean over its rows."""

    def __init__(self, parts: Sequence[Features], sums: NoisySums) -> None:
        self.parts, self.sums = list(parts), sums

        def counted(part: Features) -> Tensor:
            return torch.cat([part.is_row[..., None], part.row_weights.sqrt()], 2)

        units, spread = self._sum(counted, 2, math.sqrt(2), _SMALL).tolist()
        self.units = max(units, sums.std(_SMALL), 1.0)
        # The norm of a unit's mean, if its rows have the norm 1 and are orthogonal.
        is_single = spread > units - 4 * sums.std(_SMALL) * 2
        self.spread = 1.0 if is_single else max(spread / self.units, 1 / 8)

    def _sum(self, of_rows: OfRows, size: int, bound: float, share: float) -> Tensor:
        parts = (OuterProducts(part.row_weights, of_rows(part)) for part in self.parts)
        return self.sums.release(parts, (1, size), bound, share)[0].float()

    def mean(self, of_rows: OfRows, size: int, bound: float, share: float = _SMALL) -> Tensor:
        return self._sum(of_rows, size, bound, share) / self.units

    def error(self, bound: float, share: float = _SMALL) -> float:
        """The deviation of the noise on each coordinate of a mean."""
        return bound * self.sums.std(share) / self.units

    def typical_norm(self, of_rows: OfRows, guess: float) -> float:
        """The geometric mean of the three fullest octaves, or `guess` if the noise hides them."""
        norms = ((part.row_weights, of_rows(part).norm(dim=2)) for part in self.parts)
        histogram, first = _octave_counts(norms, self.sums, _SMALL)
        if first is None:
            return guess
        counts = histogram[first : first + 3].clamp(min=1e-9)
        return float(2 ** (counts @ _OCTAVES[first : first + 3] / counts.sum()))

    def centre(self, of_rows: OfRows, size: int, reach: float, shares: Sequence[float]) -> Tensor:
        """Each round clips to `reach` times the typical distance from the last round's centre."""
        centre = torch.zeros(size, device="cpu")

        def offsets(part: Features) -> Tensor:
            return of_rows(part) - centre

        for share in shares:
            bound = reach * self.typical_norm(offsets, _usual_norm(size))
            shift = self.mean(offsets, size, bound, share)
            centre = centre + _shrunk(shift, self.error(bound, share))
        return centre

    def transform(self, **changes: OfRows) -> None:
        for index, part in enumerate(self.parts):  # One at a time, since they may be large.
            self.parts[index] = replace(part, **{name: f(part) for name, f in changes.items()})


def _octave_counts(
    parts: Iterable[tuple[Tensor, Tensor]], sums: NoisySums, share: float
) -> tuple[Tensor, int | None]:
    """Gives a noised histogram, and where its three fullest octaves start if they stand out.

    Each part has the weights of some units' rows, and a norm for each row.
    """
    in_octaves = (
        OuterProducts(weights, (1 - (norms.log2()[..., None] - _OCTAVES).abs()).clamp(min=0))
        for weights, norms in parts
    )
    histogram = sums.release(in_octaves, (1, len(_OCTAVES)), 1, share)[0].float()
    most, first = histogram.unfold(0, 3, 1).sum(1).max(0)
    return histogram, None if most < _STANDS_OUT * sums.std(share) else int(first)


def fewest_units(noise_multiplier: float) -> float:
    """With fewer units, a head must guess the scale of its features and targets."""
    return _STANDS_OUT * noise_multiplier / math.sqrt(_SMALL)


def _usual_norm(width: int) -> float:
    """Features mostly come from a norm layer, and vary by somewhat less than its output's size."""
    return math.sqrt(width) * 0.7


def clipping_norm_for(norms: Tensor, sums: NoisySums) -> float | None:
    """Spends what is left of `sums` on the upper quartile of these norms, one for each unit.

    Far below it, examples that the head gets right would pull as hard as those that it gets wrong,
    and steps would only make it surer. Gives None if the noise hides the answer.
    """
    rows = torch.ones(len(norms), 1, 1, device="cpu")
    histogram, first = _octave_counts([(rows, norms[:, None])], sums, sums.share_left)
    if first is None:
        return None
    near = slice(max(first - 4, 0), first + 6)  # Further octaves would add more noise than norms.
    counts = histogram[near].clamp(min=0)
    filled = (0.75 * counts.sum() - counts.cumsum(0) + counts) / counts.clamp(min=1e-9)
    return float(f"{2 ** (_OCTAVES[near][0] - 0.5 + filled.clamp(0, 1).sum()):.2g}")


def _shrunk(noised: Tensor, error: float) -> Tensor:
    """The James-Stein estimate, which is near zero if the noise could explain all of `noised`."""
    return noised * (1 - len(noised) * error**2 / noised.square().sum()).nan_to_num().clamp(min=0)


def fit_head(
    parts: Sequence[Features],
    link: Link,
    shape: tuple[int, int],
    has_bias: bool,
    sums: NoisySums,
    class_weights: Sequence[float] | None = None,
    spared: float = 0.0,
) -> Head:
    """`shape` is the head's: outputs and width. It spends all of `sums` but the share `spared`."""
    (outputs, width), stats = shape, _Statistics(parts, sums)
    projection = _whiten(stats, width, has_bias)
    by_class = torch.tensor(class_weights, device="cpu").float() if class_weights else None
    loss = _Loss(link, outputs, by_class)
    offset, scale = _standardise_targets(stats, outputs) if link == "identity" else (0.0, 1.0)
    weights = _descend(stats, loss, projection.dimension, width + 1, spared)
    if link == "identity":
        weights *= scale
        weights[-1] += offset / _BIAS_FEATURE
    else:
        weights *= _temperature(weights, stats, loss)
        for _ in range(2):
            weights[-1] -= _bias_step(weights, stats, loss) / _BIAS_FEATURE
    whole = (projection.matrix @ weights).T
    return Head(whole[:, :width], whole[:, width] if has_bias else None)


class _Projection(NamedTuple):
    matrix: Tensor  # from the features, with a 1 appended if there is a bias
    dimension: float  # the number of directions that the whitened features fill


def _whiten(stats: _Statistics, width: int, has_bias: bool) -> _Projection:
    """Replaces the features by whitened ones of a norm near 1, with a constant appended."""
    centre = stats.centre(lambda part: part.values, width, 1, [_CENTRE] * 2)
    radius = stats.typical_norm(lambda part: part.values - centre, _usual_norm(width))
    # A head with no bias has no constant, but the features' length along their mean is nearly one.
    along = centre / centre.square().sum().clamp(min=radius**2 / 4)
    constant = F.one_hot(torch.tensor(width, device="cpu")).float() if has_bias else along
    centring = torch.eye(len(constant), width, device="cpu") - constant.outer(centre)

    def inputs(part: Features) -> Tensor:
        return F.pad(part.values, (0, int(has_bias)), value=1)

    def directions(part: Features) -> OuterProducts:
        centred = part.values - (inputs(part) @ constant)[..., None] * centre
        rows = F.normalize(centred, dim=2) * part.row_weights.sqrt()
        return OuterProducts(rows, rows)

    bound = min(1.25 * stats.spread, 1)
    moments = stats.sums.release(map(directions, stats.parts), (width, width), bound, _MOMENTS)
    variances, axes = torch.linalg.eigh((moments + moments.T) / (2 * stats.units))
    ridge = stats.error(bound, _MOMENTS) * math.sqrt(2 * width)  # the noise's largest eigenvalue
    matrix = centring @ (axes / (variances.clamp(min=0) + ridge).sqrt()).float() / radius
    stats.transform(values=lambda part: inputs(part) @ torch.cat([matrix, constant[:, None]], 1))
    norm = stats.typical_norm(lambda part: part.values[..., :-1], (ridge + 1 / width) ** -0.5)
    scales = F.pad(torch.full((width,), 1 / norm, device="cpu"), (0, 1), value=_BIAS_FEATURE)
    stats.transform(values=lambda part: part.values * scales)
    matrix = torch.cat([matrix, constant[:, None]], 1) * scales
    return _Projection(matrix, max(norm**2, _LEAST_DIMENSION))


def _standardise_targets(stats: _Statistics, outputs: int) -> tuple[Tensor, float]:
    centre = stats.centre(lambda part: part.targets, outputs, 4, [_SMALL] * 2)
    scale = stats.typical_norm(lambda part: part.targets - centre, 1.0)
    stats.transform(targets=lambda part: (part.targets - centre) / scale)
    return centre, scale


@dataclass(frozen=True)
class _Loss:
    """The loss that goes with a link. Its gradient in the logits is prediction minus target."""

    link: Link
    outputs: int
    class_weights: Tensor | None

    def targets(self, part: Features) -> Tensor:
        if self.link != "softmax":
            return part.targets
        return F.one_hot(part.targets * part.is_row, self.outputs).float()

    def predictions(self, logits: Tensor) -> Tensor:
        if self.link == "identity":
            return logits
        return logits.softmax(-1) if self.link == "softmax" else logits.sigmoid()

    def weights(self, targets: Tensor) -> Tensor:
        """Class weights as shares of the largest. With a sigmoid, a negative weighs 1."""
        if (weights := self.class_weights) is None:
            return torch.ones_like(targets[..., :1])
        if self.link == "softmax":
            return (targets @ weights)[..., None] / weights.max()
        return (1 - targets + targets * weights) / weights.max().clamp(min=1)

    def residuals(self, part: Features, weights: Tensor) -> Tensor:
        targets = self.targets(part)
        return (self.predictions(part.values @ weights) - targets) * self.weights(targets)

    def gradients(self, part: Features, weights: Tensor) -> OuterProducts:
        shares = (self.weights(self.targets(part)) * part.is_row[..., None]).amax((1, 2))
        return OuterProducts(part.values, self.residuals(part, weights) * part.row_weights, shares)


class _Prior(NamedTuple):
    logits: Tensor
    curvature: float  # of the loss in the logits, where that is greatest
    weight: float  # of the average row


def _prior(stats: _Statistics, loss: _Loss) -> _Prior:
    """What to predict before the features are seen."""
    if loss.link == "identity":
        return _Prior(torch.zeros(loss.outputs, device="cpu"), 1, 1)
    bound = 1 if loss.link == "softmax" else min(math.sqrt(loss.outputs), 2)
    rates, error = stats.mean(loss.targets, loss.outputs, bound), stats.error(bound)
    even = 1 / loss.outputs if loss.link == "softmax" else float(rates.mean())
    least = min(error, 0.5 / loss.outputs)
    rates = (even + _shrunk(rates - even, error)).clamp(least, 1 - least)
    each = torch.eye(loss.outputs, device="cpu")
    if loss.link == "softmax":
        masses = rates * loss.weights(each)[:, 0]
        rates = masses / masses.sum()
        curvature = 2 * float((rates * (1 - rates)).max())
        return _Prior(rates.log(), max(curvature, 1 / 8), float(masses.sum()))
    yes, no = rates * loss.weights(each.sum(0)), (1 - rates) * loss.weights(0 * each[0])
    curvature = float((yes * no / (yes + no) ** 2).max())
    return _Prior((yes / no).log(), max(curvature, 1 / 16), float((yes + no).max()))


def _descend(
    stats: _Statistics, loss: _Loss, dimension: float, width: int, spared: float
) -> Tensor:
    """Gradient descent with momentum. The less noise there is, the further it goes."""
    prior, bound = _prior(stats, loss), _CLIPPING_NORM[loss.link] * stats.spread
    share = stats.sums.share_left - spared - 3.01 * _SMALL  # Calibration takes three releases.
    mass = stats.units * prior.weight
    noise = bound * stats.sums.std(share) / mass  # in the mean of all steps' gradients
    distance = _LOGIT_NOISE * math.log(max(loss.outputs, 2)) / noise * (1 - _MOMENTUM)
    rate = dimension / prior.curvature  # Any longer step would overshoot.
    steps = min(max(math.ceil(distance / rate), _FEWEST_STEPS), _MOST_STEPS)
    rate = min(rate, distance / steps)
    weights = torch.zeros(width, loss.outputs, device="cpu")
    weights[-1], velocity = prior.logits / _BIAS_FEATURE, torch.zeros_like(weights)
    for _ in range(steps):
        parts = (loss.gradients(part, weights) for part in stats.parts)
        total = stats.sums.release(parts, (width, loss.outputs), bound, share / steps)
        velocity = _MOMENTUM * velocity + total.float() / mass
        weights = weights - rate * velocity
    return weights - rate * velocity * _MOMENTUM / (1 - _MOMENTUM)


def _temperature(weights: Tensor, stats: _Statistics, loss: _Loss) -> Tensor:
    """Clipping and a few steps leave the head too sure or too unsure, which a temperature mends."""

    def overconfidence(part: Features) -> Tensor:
        logits, targets = part.values @ weights, loss.targets(part)
        if loss.link == "softmax":
            is_right = targets.gather(2, logits.argmax(2, keepdim=True))
            sure = [(logits * each).softmax(2).amax(2, keepdim=True) for each in _TEMPERATURES]
        else:
            is_right = ((logits > 0) == (targets > 0.5)).float()
            sure = [(logits.abs() * each).sigmoid() for each in _TEMPERATURES]
        return torch.stack([((p - is_right) * loss.weights(targets)).sum(2) for p in sure], 2)

    gaps = stats.mean(overconfidence, len(_TEMPERATURES), 2)
    return _TEMPERATURES[gaps.abs().argmin()]


def _bias_step(weights: Tensor, stats: _Statistics, loss: _Loss) -> Tensor:
    """A Newton step for the biases alone. Clipping favours common classes, and this undoes that."""

    def derivatives(part: Features) -> Tensor:
        targets, chances = loss.targets(part), loss.predictions(part.values @ weights)
        both = chances - targets, chances * (1 - chances)
        return torch.cat([each * loss.weights(targets) for each in both], 2)

    slopes, curvatures = stats.mean(derivatives, 2 * loss.outputs, 1.5).chunk(2)
    error = stats.error(1.5)
    step = _shrunk(slopes, error) / (curvatures.clamp(min=0) + 3 * error)
    # The logits of a softmax move against each other.
    return (step * (1 - 1 / loss.outputs) if loss.link == "softmax" else step).clamp(-1, 1)
