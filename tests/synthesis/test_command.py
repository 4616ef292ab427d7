"""`truetune synthesize` writes rows in the data's own columns, under the model's statement."""

import csv
import hashlib
import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.distributed.crew import run
from tests.tasks.jobs import write
from truetune.backend.rng import seeded
from truetune.cli import main
from truetune.cli.synthesize import PARSER
from truetune.data.reading.columns import Columns
from truetune.models.for_inference import LoadedModel
from truetune.models.objectives.task_loss import ComputeContext
from truetune.settings.data import DataSettings
from truetune.settings.synthesize import SynthesisSettings
from truetune.synthesis import sampling
from truetune.tasks.synthesis import RowFormat
from truetune.training.setup.dataset import Records

WORDS = {"happy": ["fine", "good", "=great"], "sad": ["bad", "poor", "dull"]}
WARDS = {"happy": "north", "sad": "south"}
HEADER = ["Ward", "Free Text", "Mood", "who"]
COLUMNS = ["--text_column", "free text", "--label_column", "mood"]
TEXT_ONLY = [*COLUMNS, "--columns", "Mood,Free Text", "--max_steps", "1"]


def table_rows():
    draw = random.Random(0)
    for number in range(200):
        mood = "sad" if number % 4 == 0 else "happy"
        words = " ".join(draw.choices(WORDS[mood], k=draw.randint(1, 6)))
        yield [WARDS[mood], words, mood, f"person {number // 2}"]


def rows_in(folder):
    with (folder / "synthetic.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It holds a model with a token for each word, and the table."""
    folder = tmp_path_factory.mktemp("synthesis")
    words = [*WORDS, *WARDS.values(), *(word for own in WORDS.values() for word in own)]
    tokens = ["</s>", "<unk>", "\n", "mood:", "ward:", "free_text:", *words]
    core = Tokenizer(models.WordLevel({each: k for k, each in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(" ", "removed"), decoders.WordPiece()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.add_tokens(["\n"])
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    size = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 24}
    config = tf.GPT2Config(vocab_size=len(tokens), **size, bos_token_id=0, eos_token_id=0)
    tf.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([HEADER, *table_rows()])
    return folder


def command(base, out, *more):
    files = ["--model_name", base / "model", "--data_path", base / "table.csv", "--output_dir", out]
    return list(map(str, ["synthesize", *files, "--use_cpu", "--count", 40, *more]))


@pytest.fixture(scope="module")
def trained(base):
    privacy = "--target_epsilon 100 --user_column who --insecure_privacy_seed 0"
    steps = "--max_steps 70 --global_batch_size 16 --learning_rate 0.03 --lr_scheduler_type linear"
    more = [*COLUMNS, *privacy.split(), *steps.split(), "--disable_dropout"]
    assert main(command(base, base / "out", *more)) == 0
    return base / "out"


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "out")


def test_rows_have_the_datas_columns_and_the_censuss_mix(trained):
    header, *rows = rows_in(trained)
    statement = json.loads((trained / "privacy.json").read_text())
    histogram = statement["census"]["histogram"]
    assert header == HEADER[:3]
    assert len(rows) == 40
    for mood, count in Counter(row[2] for row in rows).items():
        assert abs(count - 40 * histogram[mood] / sum(histogram.values())) < 1
    assert sum(ward == WARDS[mood] for ward, _, mood in rows) > 34
    assert sum(set(text.lstrip("'").split()) <= set(WORDS[mood]) for _, text, mood in rows) > 25
    assert {row[1][:2] for row in rows} & {"=g", "'="} == {"'="}
    digest = hashlib.sha256((trained / "synthetic.csv").read_bytes()).hexdigest()
    assert statement["sha256"]["synthetic.csv"] == digest
    assert {path.name for path in trained.iterdir()} == {*statement["sha256"], "privacy.json"}
    assert "Shares of Ward" in (trained.with_suffix(".run") / "synthetic.html").read_text()


def test_more_rows_are_new_and_cost_no_epsilon(folder, tmp_path):
    before, statement = rows_in(folder), json.loads((folder / "privacy.json").read_text())
    assert main(f"synthesize {folder} --count 40 --seed 42".split()) == 0
    after, later = rows_in(folder), json.loads((folder / "privacy.json").read_text())
    assert (len(after), after[:41]) == (81, before)
    assert after[41:] != before[1:]
    assert later | {"sha256": None} == statement | {"sha256": None}
    assert main(["epsilon", str(folder)]) == 0
    elsewhere = f"synthesize {folder} --count 3 --output_dir {tmp_path / 'more'}".split()
    assert [main(elsewhere), main(elsewhere)] == [0, 2]
    assert (len(rows_in(tmp_path / "more")), rows_in(folder)) == (4, after)


def test_rows_may_be_moved_away_but_not_changed(folder, capsys):
    path, more = folder / "synthetic.csv", f"synthesize --output_dir {folder} --count 2".split()
    path.write_text(f"{path.read_text()}north,a real record,happy\n")
    assert [main(["epsilon", str(folder)]), main(more)] == [2, 2]
    assert "synthetic.csv was changed" in capsys.readouterr().err
    path.unlink()
    assert [main(["epsilon", str(folder)]), main(more), len(rows_in(folder))] == [0, 0, 3]


def test_a_file_that_was_not_drawn_gets_no_guarantee(folder, tmp_path, capsys):
    copy = tmp_path / "copy"
    assert main(f"export {folder} --output_dir {copy}".split()) == 0
    (copy / "synthetic.csv").write_text("real records\n")
    assert [main(f"synthesize {copy} --count 2".split()), main(["epsilon", str(copy)])] == [2, 2]
    assert "synthetic.csv was added" in capsys.readouterr().err
    (copy / "synthetic.csv").unlink()
    assert main(f"synthesize {folder} --count 2 --output_dir {copy}".split()) == 2


@pytest.mark.parametrize("second", [["--target_epsilon", "8", "--labels", "happy,sad"], []])
def test_a_new_model_sets_the_earlier_rows_aside(base, tmp_path, capsys, second):
    out = tmp_path / "out"
    assert main(command(base, out, *TEXT_ONLY)) == 0
    assert "NOT PRIVATE" in capsys.readouterr().out
    earlier = (out / "synthetic.csv").read_bytes()
    assert main(command(base, out, *TEXT_ONLY, *second, "--overwrite_output_dir")) == 0
    assert (tmp_path / "out.run/set-aside-synthetic.csv").read_bytes() == earlier
    assert len(rows_in(out)) == 41


def test_two_sharded_ranks_write_one_file(base, tmp_path):
    more = ["--fsdp", "--use_peft", "--noise_multiplier", 0.5]
    run(command(base, tmp_path / "out", *TEXT_ONLY, *more), 2)
    header, *rows = rows_in(tmp_path / "out")
    assert (header, len(rows)) == (["Mood", "Free Text"], 40)


def test_the_other_commands_take_the_model(trained, base):
    assert main(f"evaluate {trained} --data_path {base / 'table.csv'}".split()) == 0
    assert main(["evaluate", str(trained), "--data_path", str(base / "table.csv"), *COLUMNS]) == 0
    assert main(["generate", str(trained), "--prompt", "mood: sad"]) == 0


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gpt2", {}),
        ("mistral", {"sliding_window": 4}),
        ("mamba", {"state_size": 4}),
        ("rwkv", {}),
        ("minimax", {"num_local_experts": 2}),
        ("openai-gpt", {}),
    ],
)
def test_each_token_is_drawn_from_its_own_rows_probabilities(trained, monkeypatch, family, more):
    """A plain pass over one row gives the scores that it had in a cached and shrinking batch."""
    saved, calls = LoadedModel.read(str(trained)), []
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    size |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = tf.AutoConfig.for_model(family, vocab_size=16, eos_token_id=0, **size, **more)
    with seeded(0):
        model = tf.AutoModelForCausalLM.from_config(config).eval()
        for weight in model.parameters():  # Some start at zero, and would hide the state.
            weight.data += 0.1 * torch.randn_like(weight)
        draw = sampling._draw_a_token
        monkeypatch.setattr(sampling, "_draw_a_token", lambda *a: calls.append(a) or draw(*a))
        saved = replace(saved, model=model)
        sampling.RowSampler(saved, SynthesisSettings(1), ComputeContext(), 12)._written([3, 6], 12)
    assert len({len(ids) for ids, _ in calls}) > 1
    for ids, scores in calls:
        alone = model(input_ids=ids[-1:], use_cache=False).logits[0, -1]
        torch.testing.assert_close(scores[-1], alone, rtol=0, atol=1e-4)


def test_broken_rows_are_drawn_again_alike_with_and_without_a_cache(trained, monkeypatch):
    def rows():
        saved, asked = LoadedModel.read(str(trained)), SynthesisSettings(1, temperature=1.5)
        sampler = sampling.RowSampler(saved, asked, ComputeContext(), 16)
        return sampler.rows(60, 0, lambda _: None), sampler.broken

    cached, broken = rows()
    monkeypatch.setattr(sampling, "DynamicCache", int)
    assert rows()[0] == cached
    assert len(cached) == 60
    assert broken


def test_rows_that_go_on_in_another_batch_are_the_same(trained, monkeypatch):
    def texts():
        saved, asked = LoadedModel.read(str(trained)), SynthesisSettings(1, top_p=1e-6)
        return sampling.RowSampler(saved, asked, ComputeContext(), 2)._written([3], 3)

    (text,) = set(texts())
    monkeypatch.setattr(sampling, "_FIRST_LENGTH", 1)
    assert texts() == 3 * [text]
    assert len(text.split()) > 3


def test_tokens_are_drawn_with_their_probabilities():
    chances = torch.tensor([0, 0.6, 0, 0.3, 0.1, 0])
    with seeded(0):
        drawn = sampling._draw_a_token(None, chances.log().expand(20_000, -1)).mean(0)
    assert drawn.tolist() == pytest.approx(chances.tolist(), abs=0.01)
    assert not drawn[chances == 0].any()


def test_a_model_that_writes_no_whole_row_is_saved_and_gives_up(base, tmp_path, capsys):
    assert main(command(base, tmp_path / "out", *COLUMNS, "--max_steps", 1)) == 1
    assert "has not learnt their form" in capsys.readouterr().err
    assert (tmp_path / "out/model.safetensors").exists()
    assert not (tmp_path / "out/synthetic.csv").exists()


def test_a_label_whose_rows_do_not_parse_leaves_its_share_to_the_others(
    folder, monkeypatch, capsys
):
    parsed = RowFormat.parsed
    monkeypatch.setattr(RowFormat, "parsed", lambda *a: None if a[1] == "sad" else parsed(*a))
    assert main(f"synthesize {folder} --count 100".split()) == 0
    assert [row[2] for row in rows_in(folder)[41:]] == 100 * ["happy"]
    assert 'label "sad"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flags", "names", "label"),
    [
        ("t.parquet", "", ("Text", "Label", "n"), "Label"),
        ("t.csv", "", ("Text", "Label", "n"), "Label"),
        ("t.csv", "--columns n", ("Text", "n"), None),
        ("t.csv", "--columns n --label_column label", ("Text", "Label", "n"), "Label"),
        ("t.jsonl", "", ("Label", "Text", "n"), "Label"),
        ("t.txt", "", ("text",), None),
    ],
)
def test_the_columns_follow_from_the_header_and_the_flags(tmp_path, name, flags, names, label):
    frame = pd.DataFrame({"Text": ["a", "b"], "Label": ["x", "y"], "n": [1, None]}, ["i", "j"])
    writers = {"t.parquet": frame.to_parquet, "t.csv": frame.to_csv, "t.txt": frame.to_string}
    writers.get(name, partial(frame.to_json, orient="records", lines=True))(tmp_path / name)
    data = PARSER.parse(f"--data_path {tmp_path / name} {flags}".split()).build(DataSettings)
    table = Records.read(data, kind="table").table
    assert (table.names, table.label) == (names, label)


def test_a_long_row_keeps_its_label(base, capsys):
    flags = command(base, base / "unused", *COLUMNS, "--max_length", 9, "--task", "synthesis")
    assert main(["plan", *flags[1:8], *flags[10:]]) == 0
    assert "The longest:\n  mood:" in capsys.readouterr().out


CELLS = st.text(st.sampled_from('ab:\n"\\ é,'), max_size=8).map(str.strip)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(CELLS, CELLS, CELLS.filter(bool))
def test_any_row_is_parsed_back(first, second, text):
    rows = RowFormat(Columns(text_column="a", label_column="l", other_columns=("b", "a:b")))
    cells = {"b": first, "a:b": second}
    assert rows.parsed("x", rows.target(cells, text)) == cells | {"a": text, "l": "x"}


@pytest.mark.parametrize("written", [" 4", " 4\ntext: ", ' "4\ntext: a', " 4\ntext: \ufffd"])
def test_a_broken_row_is_not_parsed(written):
    assert RowFormat(Columns(text_column="text", other_columns=("n",))).parsed("", written) is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "no column has a usual name for --text_column"),
        ([*COLUMNS, "--columns", "wart"], 'there is no column "wart"'),
        ([*COLUMNS, "--columns", "who", "--user_column", "who"], "names the users"),
        ([*COLUMNS, "--labels", "happy", "glad"], 'line 2: the label "sad" is not one of'),
        ([*COLUMNS, "--task", "regression"], "Remove --task"),
        ([*COLUMNS, "--class_weights", "balanced"], "Remove it"),
        ([*COLUMNS, "--count", 0], "--count must be from 1"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(base, tmp_path, capsys, more, message):
    assert main(command(base, tmp_path / "out", *more)) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_records_with_other_fields_need_the_columns_named(base, tmp_path, capsys):
    rows = [{"text": text} for _, text, _, _ in table_rows()] + [{"text": "bad", "ward": "south"}]
    flags = command(base, tmp_path / "out", "--data_path", write(tmp_path / "rows.jsonl", rows))
    assert main(flags) == 2
    assert 'line 201: this record has the columns "text", "ward"' in capsys.readouterr().err
    assert main([*flags, "--columns", "text", "--max_steps", "1"]) == 0
    assert rows_in(tmp_path / "out")[0] == ["text"]


def test_held_out_records_need_every_column(base, tmp_path, capsys):
    rows = [{"Free Text": text, "Mood": mood, "who": who} for _, text, mood, who in table_rows()]
    held_out = ["--eval_data_path", write(tmp_path / "held_out.jsonl", rows)]
    assert main(command(base, tmp_path / "out", *COLUMNS, *held_out)) == 2
    assert 'held_out.jsonl: there is no column "ward"' in capsys.readouterr().err
    assert main(command(base, tmp_path / "out", *TEXT_ONLY, *held_out)) == 0


def test_evaluate_scores_whole_rows_or_refuses(base, trained, tmp_path, capsys):
    def said(path, *more):
        status = main(["evaluate", str(trained), "--data_path", str(path), *more])
        return status, *capsys.readouterr()

    capsys.readouterr()
    assert said(base / "table.csv")[:2] == said(base / "table.csv", "--task", "synthesis")[:2]
    status, _, message = said(write(tmp_path / "t.jsonl", [{"Free Text": "bad", "Mood": "sad"}]))
    assert status == 2
    assert 'there is no column "ward"' in message


def test_rows_are_not_added_to_those_of_another_table(base, folder, tmp_path, capsys):
    assert main(command(base, tmp_path / "new", *TEXT_ONLY)) == 0
    before = rows_in(folder)
    export = f"export {tmp_path / 'new'} --output_dir {folder} --overwrite_output_dir"
    assert main(export.split()) == 0
    assert main(f"synthesize {folder} --count 2".split()) == 2
    assert "does not start with this model's header" in capsys.readouterr().err
    assert rows_in(folder) == before


def test_probabilities_that_overflow_get_a_message(folder, capsys):
    assert main(f"synthesize {folder} --count 2 --temperature 1e-40".split()) == 1
    assert "Raise --temperature" in capsys.readouterr().err


def test_only_a_finished_folder_gives_more_rows(base, trained, capsys):
    assert main(f"synthesize {base / 'model'} --count 2".split()) == 2
    assert "was not trained by `truetune synthesize`" in capsys.readouterr().err
    assert main(f"synthesize {trained} --count 2 --target_epsilon 1".split()) == 2
    assert "--target_epsilon is for training" in capsys.readouterr().err
