"""Run a front end, then run it again with one more unit and the first run's noised answers.

If only noised values reach the release, the same questions are asked, each true answer is within
its sensitivity of the first run's, and the two releases are the same, byte for byte.
"""

import csv
import json
import math
import random
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from transformers.activations import NewGELUActivation

import truetune
from tests.models.tiny import LABELS, WORDS
from truetune.cli import main
from truetune.data.reading.examples import UserIds
from truetune.distributed.process_group import join
from truetune.errors import InputError
from truetune.privacy import census, mechanism, noisy_sums, private_step
from truetune.privacy.noise import add_noise
from truetune.privacy.sampling import poisson_draw
from truetune.training.setup import recipe

GELU = NewGELUActivation.forward
UNITS, HELD_OUT = 44, 0.05
MODEL_FOR = {"text": "llama", "copies": "gpt2", "labelled": "bert", "masked": "bert"}
MODEL_FOR |= {"tagged": "bert", "table": "llama", "preferences": "llama"}


@dataclass(frozen=True)
class Case:
    front_end: str  # "cli" or "trainer"
    data: str  # a key of MODEL_FOR
    newcomer: str
    by_person: bool = False
    bf16: bool = False
    fsdp: bool = False
    is_slow: bool = False  # The processor cannot afford ten epochs, so the length is measured.
    seed: int = 0

    def __str__(self):
        switches = (
            name for name in ("by_person", "bf16", "fsdp", "is_slow") if getattr(self, name)
        )
        return "-".join([self.front_end, self.data, self.newcomer, *switches]).replace(" ", "_")


@dataclass
class Question:
    step: int  # 0 for the census and the private head
    std: float
    exact: dict
    noised: dict


@dataclass
class Transcript:
    questions: list = field(default_factory=list)
    units: int = 0
    release: dict | None = None  # None if the run was refused


def records_of(case):
    """The first run's records, and the newcomer's."""
    draw = random.Random(case.seed)

    def text(length=None):
        return " ".join(draw.choices(WORDS, k=length or draw.randint(2, 9)))

    def record(who, number, **fields):
        label = {"label": LABELS[number % 2]} if case.data in ("labelled", "table") else {}
        if case.data == "preferences":
            return {"who": who, "prompt": text(), "chosen": text(), "rejected": text()}
        if case.data == "tagged":
            tags = [LABELS[number % 2]] * 2 + [LABELS[number % 4 // 2]]
            return {"who": who, "tokens": text(3).split(), "tags": tags}
        return {"who": who, "text": text()} | label | fields

    shared = {"text": text(5)} if case.data == "copies" else {}
    rows = [
        record(f"user {unit}", unit, **shared)
        for unit in range(UNITS)
        for _ in range(1 + unit % 3 if case.by_person else 1)
    ]
    awkward = {
        "plain": {},
        "long": {"chosen" if case.data == "preferences" else "text": text(29)},
        "other order": {},
        "new label": {"label": "a rare disease"},
        "new tags": {"tags": ["B-rare", LABELS[0], "B-rarer"]},
        "new key": {"summary": text()},
        "like a header": {"who": "who", "text": "text", "label": "label"},
        "nan": {"text": math.nan},
        "other case": {"who": "USER 1"},
    }[case.newcomer]
    if case.newcomer == "other order":
        return rows, [dict(reversed(record("newcomer", 0).items()))]
    return rows, [record("newcomer", 0) | awkward for _ in range(3 if case.by_person else 1)]


def _through_the_cli(case, rows, model, folder):
    is_table = case.newcomer == "like a header"
    if case.data == "table" and not case.by_person:
        rows = [{name: row[name] for name in row if name != "who"} for row in rows]
    path = folder / ("records.csv" if is_table else "records.jsonl")
    with path.open("w", newline="") as file:
        if is_table:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    flags = f"--model_name {model} --data_path {path} --output_dir {folder / 'out'} --use_cpu "
    flags += "--target_epsilon 10 --global_batch_size 32 --skip_bad_records "
    flags += "" if case.is_slow else "--num_train_epochs 1 "
    flags += f"--bf16 {case.bf16} --save_steps 1"
    if case.by_person:
        flags += f" --user_column who --eval_fraction {HELD_OUT}"
    command = "train"
    if case.data == "table":  # Even a model that has learnt nothing writes a row of one cell.
        command, flags = "synthesize", f"{flags} --count 12 --eval_fraction {HELD_OUT}"
        flags += " --labels blue green" * (case.newcomer != "new label")
    status = main([command, *flags.split(), *(["--fsdp"] if case.fsdp else [])])
    assert status in (0, 2)
    return status == 0


def _through_trainer(case, rows, model, folder):
    transformers.set_seed(42)
    arguments = truetune.TrainingArguments(
        str(folder / "out"),
        target_epsilon=10,
        global_batch_size=32,
        per_device_train_batch_size=32,
        num_train_epochs=1,
        bf16=case.bf16,
        fsdp="full_shard" if case.fsdp else None,
        user_column="who" if case.by_person else None,
        use_cpu=True,
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    given = {"model": str(model), "train_dataset": rows}
    if case.data in ("labelled", "masked"):
        data = Dataset.from_list([row | tokenizer(row["text"]) for row in rows])
        given |= {"train_dataset": data, "processing_class": tokenizer}
    if case.data == "labelled":
        given["train_dataset"] = data.class_encode_column("label")
    if case.data == "masked":
        tokenizer.mask_token = "<unk>"
        given["model"] = transformers.AutoModelForMaskedLM.from_pretrained(model)
        given["data_collator"] = transformers.DataCollatorForLanguageModeling(
            tokenizer, True, False, 0.5
        )
    try:
        truetune.Trainer(args=arguments, **given).train()
    except (InputError, truetune.PrivacyError):
        return False
    return True


def _rounded_by_shape(activation, inputs):
    """Large kernels round bf16 by the shape of their operands. Tiny ones may not, so this does."""
    result = GELU(activation, inputs)
    return result * (1 + sum(inputs.shape) % 7 / 128) if inputs.dtype == torch.bfloat16 else result


def _transcript(case, rows, model, folder, earlier=None, place=None):
    """With `earlier`, its answers are replayed, and the unit at `place` is in every draw."""
    transcript, sizes = Transcript(), []

    def answer(sums, std, key, step, **options):
        exact = {name: each.clone() for name, each in sums.items()}
        if earlier is None:
            add_noise(sums, std, key, step, **options)
        else:
            assert len(transcript.questions) < len(earlier.questions), "one more question"
            noised = earlier.questions[len(transcript.questions)].noised
            for name, each in sums.items():
                assert name not in noised or noised[name].shape == each.shape, "another shape"
                each.copy_(
                    noised.get(name, 0)
                )  # A new label's noise leaves it under the threshold.
        noised = {name: each.clone() for name, each in sums.items()}
        transcript.questions.append(Question(step, std, exact, noised))

    def draw(key, step, units, rate):
        """Gives each of the first run's units the coin that it had there."""
        sizes.append(units)
        if earlier is None or units == earlier.units:
            return poisson_draw(key, step, units, rate)
        others = poisson_draw(key, step, units - 1, rate)
        return np.sort(np.append(others + (others >= place), place))

    folder = folder / ("first" if earlier is None else "second")
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secrets, "token_bytes", bytes)
        patch.setattr(NewGELUActivation, "forward", _rounded_by_shape)
        patch.setattr(census, "add_noise", answer)
        patch.setattr(noisy_sums, "add_noise", answer)
        patch.setattr(private_step, "add_noise", answer)
        patch.setattr(mechanism, "poisson_draw", draw)
        if case.is_slow:
            patch.setattr(recipe, "_affordable", lambda _, units, tokens: units + 64 // tokens)
        front_end = _through_the_cli if case.front_end == "cli" else _through_trainer
        has_finished = front_end(case, rows, model, folder)
    join(use_cpu=True).barrier()
    files = sorted(path for path in (folder / "out").rglob("*") if path.is_file())
    assert has_finished or not files
    if has_finished:
        transcript.units = sizes[0]
        transcript.release = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return transcript


def _place_of_the_newcomer(case, rows):
    if not case.by_person:
        return 0 if case.front_end == "cli" else len(rows)
    ids = {UserIds()(row["who"], "") for row in rows}
    if case.front_end == "cli":  # --eval_fraction holds some users out.
        ids = {each for each in ids if each >= HELD_OUT * 2**64}
    return sum(each < UserIds()("newcomer", "") for each in ids)


def replay(case, model, folder):
    """Gives the most that the newcomer moved a step or the head, in bounds, or None if refused."""
    ranks, (rows, newcomer) = join(use_cpu=True), records_of(case)
    first = _transcript(case, rows, model, folder)
    assert first.release is not None
    assert ("out/synthetic.csv" in first.release) == (case.data == "table")
    # Trainer's random draws for a record follow its index, so there the newcomer comes last.
    more = newcomer + rows if case.front_end == "cli" else rows + newcomer
    second = _transcript(case, more, model, folder, first, _place_of_the_newcomer(case, rows))
    if second.release is None:
        return None
    asked = [[(each.step, each.std) for each in run.questions] for run in (first, second)]
    assert asked[0] == asked[1], "other questions"
    statement, moves = json.loads(first.release["out/privacy.json"]), []
    assert case.is_slow == bool(statement["census"]["length"])
    head_squares = 0.0
    for old, new in zip(first.questions, second.questions, strict=True):
        names = old.exact.keys() | new.exact.keys()
        changes = (new.exact.get(name, 0) - old.exact.get(name, 0) for name in names)
        squares = sum(float(change.double().square().sum()) for change in changes)
        if case.fsdp and old.step:
            (squares,) = ranks.all_reduce_sum(squares)
        if any(name.startswith("head ") for name in old.exact):  # These share one charge.
            head_squares += squares * (statement["private_head"]["noise_multiplier"] / old.std) ** 2
            continue
        charge = "length_charge" if "length" in old.exact else "charge"
        charged = statement if old.step else statement["census"][charge]
        moves.append(math.sqrt(squares) * charged["noise_multiplier"] / old.std)
    most = max(*moves, math.sqrt(head_squares))
    assert most <= 1.001, f"past the sensitivity: {most:.3f}"
    differing = [
        name
        for name in first.release | second.release
        if first.release.get(name) != second.release.get(name)
    ]
    assert not differing, f"another release: {differing}"
    return max(moves[-1], math.sqrt(head_squares))


def require(case, model, folder):
    """A newcomer is refused, counts as zero or is clipped, as its kind says."""
    moved = replay(case, model, folder)
    if case.newcomer in ("plain", "long", "new tags", "other order"):
        assert moved > 0.5
    elif case.newcomer == "new label":
        assert moved < 1e-3


ON_TWO_RANKS = [
    Case("cli", "copies", "long", bf16=True, fsdp=True),
    Case("cli", "labelled", "new label", by_person=True),
    Case("trainer", "text", "long", by_person=True, bf16=True, fsdp=True),
    Case("trainer", "masked", "plain"),
]


def on_two_ranks(_):
    def each_case(arguments):
        workshop, folder = map(Path, arguments)
        for case in ON_TWO_RANKS:
            require(case, workshop / MODEL_FOR[case.data], folder / str(case))
        return 0

    return each_case
