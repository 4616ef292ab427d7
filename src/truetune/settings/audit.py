"""The options that `truetune audit` adds to those of `train`."""

from dataclasses import dataclass

from truetune.settings.options import POSITIVE, PROBABILITY, Group, Limit, option


@dataclass(frozen=True)
class AuditSettings(Group):
    """Audit."""

    canaries: int = option(
        "How many of each kind to plant. More can show a larger epsilon.",
        500,
        limit=Limit("from 50 to 100,000", lambda value: 50 <= value <= 100_000),
    )
    confidence: float = option("That both lower bounds hold.", 0.95, limit=PROBABILITY)
    secret_copies: int = option(
        "How many records hold the secret. Epsilon covers one.", 1, limit=POSITIVE
    )
    compare_without_privacy: bool = option(
        "Train a second time without privacy, and try to extract the secret from that too.", True
    )
    privacy_engine: bool = option(
        "Audit PrivacyEngine, in a loop written for Opacus, in place of the loop of `train`.", False
    )
