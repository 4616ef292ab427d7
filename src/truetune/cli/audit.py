"""`truetune audit`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from truetune.cli.preparing import launched, prepared_run
from truetune.errors import InputError, TrainingError
from truetune.settings.options import POSITIVE, PROBABILITY, Group, Limit, option
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.privacy import PrivacySettings
from truetune.settings.train import GROUPS, REFUSED, RunSettings, TrainSettings
from truetune.storage import write_atomically

if TYPE_CHECKING:
    from truetune.auditing.audit import Audit, Extraction

FORMAT_VERSION = 1
_NOT_IN_THE_ENGINE = (
    "user_column",
    "privacy_ledger",
    "insecure_privacy_seed",
    "noise_corrected_adam",
    "clipping_memory",
)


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
    if settings.privacy_engine:
        _refuse_what_the_engine_lacks(parsed)
    if (status := launched(parsed, PARSER)) is not None:
        return status
    with prepared_run(parsed, PARSER) as (real, terminal):
        from truetune.auditing.audit import audit, extraction_without_privacy, train_through_loop
        from truetune.compat.opacus.audit_loop import train_through_engine
        from truetune.training.setup.from_flags import prepare

        if real.held_out:
            terminal.log("An audit evaluates nothing, so the held-out records have no effect.")
        training = train_through_engine if settings.privacy_engine else train_through_loop
        found, ranks, openly = (
            audit(
                real,
                terminal,
                training,
                settings.canaries,
                settings.secret_copies,
                settings.confidence,
            ),
            real.mesh.ranks,
            None,
        )
        if settings.compare_without_privacy and found.secret:
            terminal.log("Once more, without privacy.")
            ordinary = prepare(_without_privacy(found, real.settings), lambda _: None, False, ranks)
            openly = extraction_without_privacy(ordinary, found, settings.secret_copies, terminal)
        for line in _told(found, openly, settings):
            terminal.log(line)
        if ranks.is_first:
            write_atomically(real.folder / "audit.json", _as_json(found, openly, settings))
        ranks.barrier()
        if found.refutes:
            raise TrainingError("The audit refutes the claimed epsilon. Release no such model.")
    return 0


def _refuse_what_the_engine_lacks(parsed: ParsedArgs) -> None:
    lacking = [
        name
        for name in _NOT_IN_THE_ENGINE
        if (value := parsed.values.get(name)) is not None and value is not False
    ]
    if parsed.values.get("clipping") == "automatic":
        lacking.append("clipping automatic")
    if lacking:
        raise InputError(
            f"PrivacyEngine has nothing like --{lacking[0]}. Leave that out, or audit without "
            "--privacy_engine."
        )


def _without_privacy(found: "Audit", settings: RunSettings) -> TrainSettings:
    """With the same steps and batches."""
    plan = found.run.sampler
    assert isinstance(settings, TrainSettings)
    steps = replace(settings.steps, global_batch_size=plan.batch_size, max_steps=plan.steps)
    return replace(settings, privacy=PrivacySettings(), steps=steps)


def _told(found: "Audit", openly: "Extraction | None", settings: AuditSettings) -> Iterator[str]:
    from truetune.auditing.audit import RIVALS

    yield f"Claimed: epsilon {found.claimed:.3f} at delta {found.delta:g}."
    for kind, bound in (("Gradient", found.by_gradients), ("Text", found.by_text)):
        yield (
            f"{kind} canaries: {bound.right} of {bound.guesses} guesses right, so epsilon is at "
            f"least {bound.epsilon:.2f}, with {settings.confidence:.0%} confidence."
        )
    if (most := found.by_gradients.most) <= found.claimed:
        yield (
            f"{settings.canaries:,} canaries can show at most {most:.2f}, so this audit could not "
            "have refuted the claim. Audit the same set-up at --target_epsilon 1."
        )
    for how, extraction in (("With", found.secret), ("Without", openly)):
        if extraction:
            yield (
                f"{how} privacy, the secret ranks {extraction.rank} of {RIVALS + 1} by loss, and "
                f"the model {'writes' if extraction.is_written else 'does not write'} it out."
            )


def _as_json(found: "Audit", openly: "Extraction | None", settings: AuditSettings) -> str:
    parts = {
        "gradient_canaries": found.by_gradients,
        "text_canaries": found.by_text,
        "secret_with_privacy": found.secret,
        "secret_without_privacy": openly,
    }
    claimed = found.claimed if found.claimed < float("inf") else None
    stored = {"format_version": FORMAT_VERSION, "claimed_epsilon": claimed, "delta": found.delta}
    figures = {name: part and asdict(part) for name, part in parts.items()}
    return json.dumps({**stored, "refuted": found.refutes, **asdict(settings), **figures}, indent=2)
