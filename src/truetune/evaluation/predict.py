"""Copies a source's rows to a file with their predictions, holding a few at a time.

The source is read twice. The first reading finds every fault before the model has done any work.
"""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from truetune.data.cache import stamps
from truetune.data.reading.columns import LABEL_KINDS, Columns
from truetune.data.reading.examples import Example
from truetune.data.reading.records import BadRecordError, Record, column_key, quoted
from truetune.data.reading.sources import Source, check_encoding_is_used, find
from truetune.data.reading.unlabelled import UnlabelledRecords
from truetune.errors import InputError
from truetune.evaluation.evaluator import model_for, progress
from truetune.evaluation.output_file import Layout, Row, check_replaceable, write_rows
from truetune.evaluation.predictor import Encoded, Predictor
from truetune.models.for_inference import LoadedModel, task_of_stored
from truetune.models.generate import GenerationOptions
from truetune.models.stored_model import StoredModel
from truetune.settings.predict import PredictSettings
from truetune.tasks.base import Task

Log = Callable[[str], None]

# Records are sorted by length within this many batches, so that little of a batch is padding.
_BATCHES_AT_A_TIME, _CHARACTERS_AT_A_TIME = 32, 1 << 24
_MAX_NOTES = 5


@dataclass(frozen=True)
class Job:
    settings: PredictSettings
    source: UnlabelledRecords
    saved: LoadedModel

    @classmethod
    def read(cls, settings: PredictSettings) -> "Job":
        """Finds the files and their column before any weights are loaded."""
        check_replaceable(settings.output_file, settings.prediction_column)
        name = settings.model_name_or_path
        stored = StoredModel.read(name, settings.revision, settings.trust_remote_code)
        task = task_of_stored(stored)
        source = Source(
            settings.data_path,
            held_out=True,
            split=settings.dataset_test_split,
            config=settings.dataset_config_name,
            sheet=settings.sheet_name,
            sample_by=settings.sample_by,
            encoding=settings.encoding,
            holds_images=task.reads_images,
            is_unlabelled=True,
        )
        check_encoding_is_used([files := find(source)])
        records = UnlabelledRecords.of(files, _flags(settings, stored, task))
        return cls(
            settings,
            records,
            model_for(stored, settings.max_length, settings.use_cpu, settings.bf16),
        )

    def run(self, log: Log, options: GenerationOptions) -> None:
        settings, files, info = self.settings, self.source.files, self.saved.task_info
        predictor, before = Predictor(self.saved, settings, options), stamps(files.files)
        layout = Layout(settings.prediction_column, info.task.blank_prediction(predictor.labels))
        count, broken, cut, first_fault = self._check(predictor, layout, log), 0, 0, ""

        def groups() -> Iterator[list[Row]]:
            nonlocal broken, cut, first_fault
            for window in self._windows([]):
                inputs = self._encoded(window, predictor)
                usable = [each for each in inputs if isinstance(each, Encoded)]
                predictions, rows = iter(predictor.predictions(usable)), list[Row]()
                cut += sum(each.example.truncated for each in usable)
                for record, each in zip(window, inputs, strict=True):
                    if is_broken := not isinstance(each, Encoded):
                        broken += 1
                        first_fault = first_fault or f"{record.place}: {each}"
                    rows.append((record.written(), None if is_broken else next(predictions)))
                yield rows
                advance(len(window))
            if stamps(files.files) != before:
                raise InputError(f"{files.name} changed while it was being read. Run again.")
            if broken == count:
                raise InputError(f"No record is usable. The first is {first_fault}.")

        with progress("predicting", count) as advance:
            escaped = write_rows(settings.output_file, layout, groups(), self._is_for_excel())
        if broken:
            log(f"{broken:,} of {count:,} rows have no prediction. The first is {first_fault}.")
        if cut:
            log(
                f"{cut:,} of {count:,} rows were read only in part, up to {info.max_length} tokens."
            )
        if predictor.cut_answers:
            log(
                f"{predictor.cut_answers:,} of {count:,} answers were cut off, by --max_new_tokens "
                f"{settings.max_new_tokens} or by the model's last position."
            )
        if escaped:
            log(
                f"Cells that a spreadsheet would run as formulas got a leading apostrophe: "
                f"{escaped:,}. JSON Lines and Parquet keep the exact text."
            )
        log(f"Wrote {count:,} rows to {settings.output_file}.")

    def _check(self, predictor: Predictor, layout: Layout, log: Log) -> int:
        """Gives `layout` the rows' columns, and returns the number of rows."""
        count, notes, files = 0, list[str](), self.source.files
        for window in self._windows(notes):
            for record in window:
                layout.add_columns_of(record)
            if not self.settings.skip_bad_records:
                self._encoded(window, predictor)
            count += len(window)
        for note in notes[:_MAX_NOTES]:
            log(note)
        if left_out := files.left_out:
            log(f"Files in other formats were not read: {len(left_out):,}, such as {left_out[0]}.")
        read = (
            "images" if files.images else f"rows, read by the column {quoted(self.source.column)}"
        )
        log(f"{files.name}: {count:,} {read}.")
        return count

    def _windows(self, notes: list[str]) -> Iterator[list[Record]]:
        window, size = [], 0
        most = _BATCHES_AT_A_TIME * self.settings.per_device_eval_batch_size
        for record in self.source.records(notes):
            window.append(record)
            size += sum(len(cell) for cell in record.fields.values() if isinstance(cell, str))
            if len(window) == most or size > _CHARACTERS_AT_A_TIME:
                yield window
                window, size = [], 0
        if window:
            yield window

    def _encoded(
        self, window: list[Record], predictor: Predictor
    ) -> list[Encoded | BadRecordError]:
        """Raises the first fault, unless bad records are to be skipped."""
        read: list[Example | BadRecordError] = []
        for record in window:
            try:
                read.append(self.source.example_of(record))
            except BadRecordError as fault:
                read.append(BadRecordError(str(fault)))  # Its traceback would keep the window.
        encoded = iter(predictor.encoded([each for each in read if isinstance(each, Example)]))
        inputs = [next(encoded) if isinstance(each, Example) else each for each in read]
        for record, each in zip(window, inputs, strict=True):
            if isinstance(each, BadRecordError) and not self.settings.skip_bad_records:
                raise InputError(f"{record.place}: {each}, or pass --skip_bad_records.")
        return inputs

    def _is_for_excel(self) -> bool:
        """Excel needs a byte-order mark, which trips some other readers. The source tells which."""
        files = self.source.files
        if files.format != "CSV":
            return files.format == "Excel"
        with files.files[0].open("rb") as file:
            return bool(self.settings.encoding) or file.read(3) == codecs.BOM_UTF8


def _flags(settings: PredictSettings, stored: StoredModel, task: Task) -> Columns:
    info = stored.task_info
    # A model that truetune did not train may be given a conversation as well as a prompt.
    kind = info.kind if info else "chat" if task.is_causal else task.kinds[0]
    trained = (info and info.input_column) or next(iter(task.columns), None)
    reads_context = info.reads_context if info else None
    if reads_context is None:  # As in training, a column that is named is the whole prompt.
        reads_context = task.generates and kind != "text" and not settings.text_column
    return Columns(
        text_column=settings.text_column,
        context_column="input" if reads_context else None,
        label_kind=kind if kind in LABEL_KINDS else None,
        unlabelled=kind,
        trained_column=column_key(trained) if trained else None,
    )
