"""Takes a private run's census, in which each unit counts once. A resumed run reuses its own."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from truetune.console import listed
from truetune.data.labels import in_label_order
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.privacy.census import (
    Census,
    noise_beside_training,
    noise_for_budget,
    take_census,
    with_length,
)
from truetune.privacy.randomness import SecretKey
from truetune.settings.privacy import PrivacySettings
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.terminal import Log

# For each training record, its user's number (0 if the record is the unit) and its labels.
Labelled = Iterable[tuple[int, tuple[str, ...]]]


def census_of_count(units: int, settings: RunSettings, start: ResumePoint, ranks: Ranks) -> Census:
    """A collective."""
    return _census(lambda _: (units, None), settings, start, ranks)


def census_of_labels(
    records: Labelled, settings: RunSettings, start: ResumePoint, ranks: Ranks
) -> Census:
    """A collective. A unit counts for one of its labels, drawn at random, or for none."""

    def units_and_labels(key: SecretKey) -> tuple[int, list[str]]:
        units, seen = defaultdict[tuple[int, str], list[str]](list), Counter[str]()
        for user, labels in records:
            # Records with the same labels are numbered, so one more adds a draw and moves none.
            seen[name := json.dumps(distinct := sorted(set(labels)))] += 1
            units[(user, "") if settings.protects_users else (seen[name], name)] += distinct
        if settings.privacy.noise_multiplier == 0:  # An exact census misses no label.
            return len(units), [label for own in units.values() for label in set(own)]
        draws = {unit: key.token("label", *unit) for unit, own in units.items() if len(own) > 1}
        labelled = ((own, int(draws.get(unit, "0"), 16)) for unit, own in units.items() if own)
        return len(units), [own[draw % len(own)] for own, draw in labelled]

    if start.census is not None and start.census.histogram is None:
        raise InputError("The run that is resumed had its classes declared. Declare the same.")
    return _census(units_and_labels, settings, start, ranks)


def _census(
    exact: Callable[[SecretKey], tuple[int, list[str] | None]],
    settings: RunSettings,
    start: ResumePoint,
    ranks: Ranks,
) -> Census:
    privacy, declared = settings.privacy, settings.units.num_records
    if start.census is not None:
        if declared not in (None, start.census.count):
            raise InputError(
                f"The run that is resumed was planned for a count of {start.census.count:,}, not "
                f"{declared:,}. Leave out --num_records."
            )
        return start.census
    std, key = _noise_and_key(privacy)

    def take() -> Census:
        is_preview = ranks.is_simulated  # `truetune plan` trains nothing, so it spends nothing.
        return take_census(
            *exact(key), declared, std, privacy.target_delta, None if is_preview else key
        )

    return ranks.on_first(take)


def census_with_length(
    census: Census, lengths: Iterable[float], longest: int, settings: RunSettings, ranks: Ranks
) -> Census:
    """A collective. Each of `lengths` must follow from its own unit alone."""
    std, key = _noise_and_key(settings.privacy)
    secret = None if ranks.is_simulated else key
    return ranks.on_first(lambda: with_length(census, lengths, longest, std, secret))


def _noise_and_key(privacy: PrivacySettings) -> tuple[float, SecretKey]:
    seed = privacy.insecure_privacy_seed
    key = SecretKey.fresh() if seed is None else SecretKey.insecure(seed)
    if privacy.target_epsilon:
        return noise_for_budget(privacy.target_epsilon, privacy.target_delta), key
    return noise_beside_training(privacy.noise_multiplier or 0), key


def kept_labels(
    census: Census,
    found: Sequence[str],
    source: str,
    remedy: str,
    log: Log,
    public: Sequence[str] = (),
    several: bool = False,  # A record may have several labels, and then keeps the others.
) -> list[str]:
    """Returns the `public` classes if they cover the census, and else those that it released.

    The latter are sorted, since the order of `found` may be that of the records.
    """
    assert census.histogram is not None
    if set(census.histogram) <= set(public) and set(found) & set(public):
        return list(public)
    kept = [label for label in found if label in census.histogram]
    rule = f"a private run keeps a label only if about {census.threshold:,.0f} or more hold it"
    if len(kept) < 2:
        raise InputError(
            f"{source}: {len(kept)} of its {len(found):,} labels can be released, as {rule}. If "
            f"the classes are public knowledge, {remedy}. Measurements are not classes."
        )
    if rare := listed([json.dumps(each, ensure_ascii=False) for each in found if each not in kept]):
        fate = f"No {rare} is learnt" if several else f"The records labelled {rare} count as zero"
        log(f"{fate}, as {rule}. If the classes are public knowledge, {remedy}.")
    return in_label_order(kept)
