"""`--privacy_ledger`: what several runs have spent on the same data, and what they may."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock

from truetune.errors import InputError, PrivacyError
from truetune.privacy.accounting.epsilon import Phase
from truetune.privacy.ledger import Ledger
from truetune.privacy.unit import is_same_unit
from truetune.storage import read_versioned, write_atomically

FORMAT_VERSION = 2
_RECEIPT_FILE = "receipt.txt"


@dataclass(frozen=True)
class LedgerEntry:
    output_dir: str
    ledger: Ledger  # its whole plan
    receipt: str  # new each time the run starts or stores anything, so no copy can show it twice


def _covering(paid: Ledger, wanted: Ledger) -> Ledger:
    """Takes the larger number of steps for each noise and rate. Order does not change epsilon."""
    most = _steps_by_settings(paid) | _steps_by_settings(wanted)
    phases = tuple(Phase(*settings, steps) for settings, steps in most.items())
    # A head that was paid for but never stored makes way for the one that is fitted in its place.
    anew = {head.noise_multiplier for head in wanted.heads if head not in paid.heads}
    heads = (
        each for each in paid.heads if each in wanted.heads or each.noise_multiplier not in anew
    )
    return Ledger(phases, paid.censuses, tuple(heads)).with_charges_of(wanted)


def _steps_by_settings(ledger: Ledger) -> Counter[tuple[float, float]]:
    each = (Counter({(p.noise_multiplier, p.sample_rate): p.steps}) for p in ledger.phases)
    return sum(each, Counter())


@dataclass(frozen=True)
class SharedLedger:
    """Holds one ledger for each run, whose composition stays within `epsilon`."""

    epsilon: float
    delta: float
    unit: str
    charges: tuple[LedgerEntry, ...] = ()

    @property
    def spent(self) -> float:
        return Ledger.composed(charge.ledger for charge in self.charges).epsilon(self.delta)

    def plus(self, charge: LedgerEntry, shown: str | None) -> "SharedLedger":
        """A run that has `shown` an earlier charge's receipt pays only for what that left out."""
        charges = list(self.charges)
        own = [k for k, old in enumerate(charges) if old.receipt == shown]
        if own:
            charge = replace(charge, ledger=_covering(charges.pop(own[-1]).ledger, charge.ledger))
        return replace(self, charges=(*charges, charge))

    @classmethod
    def read(cls, path: Path) -> "SharedLedger":
        stored = read_versioned(path, FORMAT_VERSION)
        try:
            charges = tuple(
                LedgerEntry(str(run["output_dir"]), Ledger.of(run, path), str(run["receipt"]))
                for run in stored["runs"]
            )
            budget = cls(
                float(stored["budget"]), float(stored["delta"]), str(stored["unit"]), charges
            )
            if not (0 < budget.epsilon < math.inf and 0 < budget.delta < 1):
                raise ValueError("the budget")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is damaged, or is no --privacy_ledger. Restore it."
            ) from error
        return budget

    def write(self, path: Path) -> None:
        runs = [
            {"output_dir": each.output_dir, "receipt": each.receipt, **asdict(each.ledger)}
            for each in self.charges
        ]
        stored: dict[str, Any] = {"format_version": FORMAT_VERSION, "budget": self.epsilon}
        stored |= {"delta": self.delta, "unit": self.unit, "runs": runs}
        write_atomically(path, json.dumps(stored, indent=2))


@dataclass(frozen=True)
class BudgetRequest:
    """One run asks to spend from the budget in `path`, and is refused if it would overspend."""

    path: Path
    budget: float | None  # needed to start a new file
    delta: float
    unit: str
    ledger: Ledger  # the run's whole plan
    output_dir: Path
    run_folder: Path  # where its receipt lies
    resumes: bool

    def granted(self) -> SharedLedger:
        """Returns the budget as it would be, or refuses. Nothing is written."""
        if self.path.exists():
            before = SharedLedger.read(self.path)
        elif self.budget is not None:
            before = SharedLedger(self.budget, self.delta, self.unit)
        else:  # A mistyped name must not start again from nothing.
            raise InputError(
                f"--privacy_ledger: {self.path} does not exist. To start it, add --privacy_budget."
            )
        if self.budget not in (None, before.epsilon):
            raise PrivacyError(
                f"{self.path} has a budget of {before.epsilon:g}, not {self.budget:g}. "
                "Leave out --privacy_budget."
            )
        if not is_same_unit(before.unit, self.unit):
            raise PrivacyError(
                f"{self.path} counts for one {before.unit}, and this run for one {self.unit}, so "
                "they cannot be added. Give every run the same --user_column or --sample_by."
            )
        charge = LedgerEntry(str(self.output_dir.resolve()), self.ledger, uuid4().hex)
        receipt, shown = self.run_folder / _RECEIPT_FILE, None
        if self.resumes and receipt.is_file():
            shown = receipt.read_text("ascii", "replace").strip()
        after = before.plus(charge, shown)
        if Ledger.composed(each.ledger for each in after.charges).threshold_delta >= after.delta:
            raise PrivacyError(
                f"{self.path}: the censuses of labels would use up its delta. Declare the classes "
                "with --labels."
            )
        if (total := after.spent) > after.epsilon:
            raise PrivacyError(
                f"{self.path}: earlier runs have spent epsilon {before.spent:.3f}. This one would "
                f"bring it to {total:.3f}, past the budget of {after.epsilon:g}. Lower "
                "--target_epsilon, or add noise."
            )
        return after

    def enter(self) -> SharedLedger:
        """Charges the whole plan before its first step. Runs that start at once take turns."""
        path = self.path.resolve()  # one lock and one file, by whichever link it is named
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f"{path.name}.lock")):
                (after := self.granted()).write(path)
                write_atomically(self.run_folder / _RECEIPT_FILE, after.charges[-1].receipt)
        except OSError as error:
            name = error.filename or self.path
            raise InputError(f"{name} cannot be written: {error.strerror}.") from error
        return after

    def renew(self) -> SharedLedger:
        """Replaces the receipt before a result is stored, so older copies must pay again."""
        return replace(self, resumes=True).enter()
