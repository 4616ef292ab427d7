"""Adds rows to a `synthetic.csv`, and lists that file in the statement beside it."""

import hashlib
import io
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from truetune.data.reading.records import column_key, quoted
from truetune.data.reading.table import Table
from truetune.distributed.process_group import device_for
from truetune.errors import InputError, TrainingError
from truetune.evaluation.evaluator import progress
from truetune.evaluation.predictions_file import inert, sheet_writer
from truetune.models.for_inference import LoadedModel
from truetune.models.objectives.task_loss import ComputeContext
from truetune.models.stored_model import StoredModel
from truetune.privacy.model_folder import holds_model, locked, replace_model, staging_in
from truetune.privacy.release import verified_statement
from truetune.privacy.release_files import SYNTHETIC_FILE, digest_of, names_in
from truetune.privacy.statement import STATEMENT_FILE
from truetune.settings.groups import ModelSettings
from truetune.settings.synthesize import SynthesisSettings
from truetune.storage import write_atomically
from truetune.synthesis.sampling import Row, RowSampler
from truetune.training.private.history import require_same_base


@dataclass(frozen=True)
class Draw:
    """Nothing here reads a record, so a draw costs no epsilon."""

    model: ModelSettings  # It names a finished folder.
    folder: Path  # for the rows; it may be the model's
    asked: SynthesisSettings
    seed: int
    batch_size: int | None

    def run(self, log: Callable[[str], None]) -> list[Row]:
        stored, path = StoredModel.of(self.model), self.folder / SYNTHETIC_FILE
        if not (table := stored.task_info and stored.task_info.table):
            raise InputError(
                f"{stored.name} was not trained by `truetune synthesize`. To train it, add "
                "--data_path and --output_dir."
            )
        source = Path(stored.name)
        with locked(self.folder):
            is_own = source.is_dir() and source.samefile(self.folder)
            statement = verified_statement(source) if (source / STATEMENT_FILE).exists() else None
            if not is_own and (path.exists() or holds_model(self.folder)):
                raise InputError(
                    f"{self.folder} already holds {SYNTHETIC_FILE} or another model. Choose "
                    "another --output_dir, or leave it out to add the rows to the model's own."
                )
            if path.exists() and not _has_header(path, table):
                raise InputError(
                    f"{path} does not start with this model's header, so rows cannot be added to "
                    "it. Move it away, or give another --output_dir."
                )
            rows = self._rows(stored, path, log)
            try:
                escaped = self._add(rows, table, statement if is_own else None)
            except OSError as error:
                raise TrainingError(f"{path} cannot be written: {error.strerror}.") from error
        if escaped:
            log(f"Cells that a spreadsheet would run as formulas got an apostrophe: {escaped:,}.")
        return rows

    def _rows(self, stored: StoredModel, path: Path, log: Callable[[str], None]) -> list[Row]:
        count, precision = self.asked.count, self.model.precision
        log(f"{'Adding' if path.exists() else 'Drawing'} {count:,} rows.")
        # With the same seed, rows that are added would repeat the earlier ones.
        earlier = digest_of(path) if path.exists() else ""
        seed = int(hashlib.sha256(f"{self.seed} {earlier}".encode()).hexdigest()[:15], 16)
        try:
            saved = LoadedModel.read(stored, device_for(self.model.use_cpu), precision)
            require_same_base(saved.model)
            sampler = RowSampler(saved, self.asked, ComputeContext(precision), self.batch_size)
            with progress("drawing", count) as advance:
                rows = sampler.rows(count, seed, advance)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise TrainingError(
                "Out of memory while drawing rows. The model is saved, so run truetune synthesize "
                "on its folder, with a lower --per_device_eval_batch_size."
            ) from error
        for label in sampler.given_up:
            log(
                f"Too few rows with the label {quoted(label)} parsed, so other labels got the rest."
            )
        if sampler.broken:
            log(f"Rows that did not parse were drawn again: {sampler.broken:,}.")
        return rows

    def _add(self, rows: list[Row], table: Table, statement: dict | None) -> int:
        """The file and its digest change together. Returns how many cells were escaped."""
        lines = [[row[column_key(name)] for name in table.names] for row in rows]
        kept, earlier = names_in(self.folder), self.folder / SYNTHETIC_FILE
        with staging_in(self.folder) as staging:
            if earlier.exists():
                shutil.copyfile(earlier, staging / SYNTHETIC_FILE)
            else:
                lines.insert(0, list(table.names))
            with (staging / SYNTHETIC_FILE).open("ab") as file:
                sheet_writer(file, False).writerows(map(inert, line) for line in lines)
            if statement is not None:
                statement["sha256"][SYNTHETIC_FILE] = digest_of(staging / SYNTHETIC_FILE)
                write_atomically(staging / STATEMENT_FILE, json.dumps(statement, indent=2))
            replace_model(self.folder, staging, kept)
        return sum(inert(cell) != cell for line in lines for cell in line)


def _has_header(path: Path, table: Table) -> bool:
    header = io.BytesIO()
    sheet_writer(header, False).writerow(map(inert, table.names))
    with path.open("rb") as file:
        return file.read(header.tell()) == header.getvalue()
