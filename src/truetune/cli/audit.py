"""`truetune audit`."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from truetune.cli.preparing import launched, prepared_run
from truetune.errors import InputError, TrainingError
from truetune.settings.options import POSITIVE, PROBABILITY, Group, Limit, option
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.privacy import PrivacySettings
from truetune.settings.train import GROUPS, REFUSED
from truetune.storage import write_atomically

if TYPE_CHECKING:
    from truetune.auditing.audit import AuditResult

FORMAT_VERSION = 1
_ONLY_FOR_TRAINING = ("report_to", "load_best_model_at_end")
_NOT_IN_THE_ENGINE = ("user_column", "privacy_ledger", "insecure_privacy_seed", "clipping_memory")


@dataclass(frozen=True)
class AuditSettings(Group):
    """Audit."""

    canaries: int = option(
        "How many gradient canaries, and how many text canaries, to plant. More canaries can prove "
        "a larger epsilon.",
        500,
        limit=Limit("from 50 to 100,000", lambda value: 50 <= value <= 100_000),
    )
    confidence: float = option("The confidence of the lower bounds.", 0.95, limit=PROBABILITY)
    secret_copies: int = option(
        "How many records hold the planted secret. Epsilon covers only one copy.", 1, limit=POSITIVE
    )
    compare_without_privacy: bool = option(
        "Train a second time without privacy, and try to extract the secret from that too.", True
    )
    privacy_engine: bool = option(
        "Audit an Opacus-style loop with PrivacyEngine, instead of `truetune train`.", False
    )


PARSER = Parser(
    "truetune audit",
    "Train once with planted canaries, and find a lower bound on epsilon. Keeps no model.",
    (*GROUPS, AuditSettings),
    refused=REFUSED,
)


def run(parsed: ParsedArgs) -> int:
    settings = parsed.build(AuditSettings)
    if not parsed.build(PrivacySettings).enabled:
        raise InputError("There is no claim to audit. Add --target_epsilon or --noise_multiplier.")
    if "resume_from_checkpoint" in parsed.values:
        raise InputError("An audit's canaries are not stored. Leave out --resume_from_checkpoint.")
    if parsed.values.get("private_head"):
        raise InputError(
            "An audit tests the steps, with the whole budget. Leave out --private_head."
        )
    if settings.privacy_engine:
        _refuse_what_the_engine_lacks(parsed)
    if (status := launched(parsed, PARSER)) is not None:
        return status
    # An audit keeps no model, and its records hold canaries.
    remarks = (*parsed.remarks, *parsed.without_effect(_ONLY_FOR_TRAINING, "on an audit"))
    values = {name: each for name, each in parsed.values.items() if name not in _ONLY_FOR_TRAINING}
    parsed = replace(parsed, values=values | {"private_head": False}, remarks=remarks)
    with prepared_run(parsed, PARSER) as (real, terminal):
        from truetune.auditing.audit import audit, train_through_loop
        from truetune.compat.opacus.audit_loop import train_through_engine

        if real.held_out:
            terminal.log("An audit evaluates nothing, so the held-out records have no effect.")
        result = audit(
            real,
            terminal,
            train_through_engine if settings.privacy_engine else train_through_loop,
            count=settings.canaries,
            secret_copies=settings.secret_copies,
            confidence=settings.confidence,
            compare_without_privacy=settings.compare_without_privacy,
        )
        for line in _findings(result, settings):
            terminal.log(line)
        if real.mesh.ranks.is_first:
            write_atomically(real.folder / "audit.json", _as_json(result, settings))
        real.mesh.ranks.barrier()
        if result.refuted:
            raise TrainingError("The audit refutes the claimed epsilon. Release no such model.")
    return 0


def _refuse_what_the_engine_lacks(parsed: ParsedArgs) -> None:
    lacking = [name for name in _NOT_IN_THE_ENGINE if parsed.values.get(name) is not None]
    if lacking:
        raise InputError(
            f"PrivacyEngine has nothing like --{lacking[0]}. Leave that out, or audit without "
            "--privacy_engine."
        )


def _findings(result: "AuditResult", settings: AuditSettings) -> Iterator[str]:
    from truetune.auditing.audit import RIVALS

    yield f"Claimed: epsilon {result.claimed_epsilon:.3f} at delta {result.delta:g}."
    for kind, bound in (("Gradient", result.gradient_canaries), ("Text", result.text_canaries)):
        yield (
            f"{kind} canaries: {bound.right} of {bound.guesses} guesses right, so epsilon is at "
            f"least {bound.epsilon:.2f}, with {settings.confidence:.0%} confidence."
        )
    if (most := result.gradient_canaries.most) <= result.claimed_epsilon:
        yield (
            f"{settings.canaries:,} canaries can show at most {most:.2f}, so this audit could not "
            "have refuted the claim. Audit the same set-up at --target_epsilon 1."
        )
    extractions = {"With": result.secret_with_privacy, "Without": result.secret_without_privacy}
    for how, extraction in extractions.items():
        if extraction:
            yield (
                f"{how} privacy, the secret ranks {extraction.rank} of {RIVALS + 1} by loss, and "
                f"the model {'writes' if extraction.is_written else 'does not write'} it out."
            )


def _as_json(result: "AuditResult", settings: AuditSettings) -> str:
    stored = {"format_version": FORMAT_VERSION, "refuted": result.refuted, **asdict(result)}
    if math.isinf(result.claimed_epsilon):  # JSON has no infinity
        stored["claimed_epsilon"] = None
    return json.dumps(stored | asdict(settings), indent=2)
