"""Flags, files and refusals."""

import csv
import os
import shutil
import subprocess
import sys

import peft
import pytest
import transformers as tf

from truetune.cli import main
from truetune.errors import InputError
from truetune.evaluation.predictions_file import check_destination, write_predictions

NUMBERED = [{"text": f"w{index}", "label": index % 2} for index in range(6)]


@pytest.fixture
def no_weights(workshop, tmp_path_factory):
    """A fault must be found before a model's weights are looked for."""
    folder = tmp_path_factory.mktemp("config")
    shutil.copy(workshop.model("t5") / "config.json", folder)
    return folder


def test_help_imports_no_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "truetune", "evaluate", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--predictions_file" in done.stdout
    assert not imported & {"torch", "transformers", "numpy"}


def test_numbered_labels_need_their_order_stated(classifier, data, refusal, evaluated):
    folder, path = classifier("NEGATIVE", "POSITIVE"), data(NUMBERED)
    message = refusal(folder, path)
    assert 'line 1: the label "0"' in message
    assert '--labels 0 1, if 0 means "NEGATIVE"' in message
    right, reverse = (evaluated(folder, path, f"--labels {o}").scores for o in ("0 1", "1 0"))
    assert (right["positive_class"], reverse["positive_class"]) == ("1", "0")
    assert right["auc"] == pytest.approx(1 - reverse["auc"])
    assert "the model has 2" in refusal(folder, path, "--labels 0 1 2")
    assert "line 2" in refusal(folder, path, "--labels 0 2 --max_eval_samples 1")
    assert "Keep the model's order" in refusal(folder, path, "--labels positive negative")


@pytest.mark.parametrize(
    ("classes", "labels"), [(("LABEL_0", "LABEL_1"), "10"), (("NO", "YES"), ("yes", "no"))]
)
def test_another_spelling_of_a_class_is_understood(classifier, data, evaluated, classes, labels):
    path = data({"text": "w1", "label": label} for label in labels)
    assert evaluated(classifier(*classes), path).scores["positive_class"] == labels[0]


def test_a_label_that_a_private_run_dropped_is_left_out_and_counted(
    flags_for, data, evaluated, refusal, tmp_path
):
    path = data({"text": "w1", "label": label} for label in ["flu", "cold"] * 150 + ["rare"])
    flags = f"--data_path {path} --noise_multiplier 1 --max_steps 1"
    assert main(["train", *flags_for("bert", flags)]) == 0
    result = evaluated(tmp_path / "out", path)
    assert result.scores["records"] == len(result.rows) == 300
    assert "1 of 301 records are left out for a label" in result.remarks
    assert "not one of the model's classes" in refusal(tmp_path / "out", data(NUMBERED))


def test_a_model_that_does_not_suit_the_records_is_refused(classifier, workshop, refusal):
    labelled, text = workshop.data("labelled"), workshop.data("text")
    several = classifier("height", "weight", problem_type="regression")
    assert "with a head that this command cannot use" in refusal(several, labelled)
    shutil.rmtree(several)
    assert "--text_column and --label_column" in refusal(classifier("0", "1"), text)
    assert "--prompt_column and --target_column" in refusal(workshop.model("gpt2"), labelled)
    assert "--max_length cannot be above 32" in refusal(
        workshop.model("gpt2"), text, "--max_length 33"
    )


def test_missing_or_diverged_weights_get_no_score(classifier, data, refusal):
    folder = classifier("0", "1")
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    weights["classifier.bias"].fill_(float("nan"))
    model.save_pretrained(folder, state_dict=dict(weights))
    assert "not finite" in refusal(folder, data(NUMBERED))
    del weights["classifier.bias"]
    model.save_pretrained(folder, state_dict=weights)
    assert "no weights for classifier.bias" in refusal(folder, data(NUMBERED))


def test_classifying_adapters_are_not_taken_for_a_language_model(workshop, refusal, tmp_path):
    base = str(workshop.model("llama"))
    peft.LoraConfig(task_type="SEQ_CLS", base_model_name_or_path=base).save_pretrained(tmp_path)
    assert "do not name their classes" in refusal(tmp_path, workshop.data("text"))


def test_a_record_with_nothing_to_score_is_named(workshop, data, refusal):
    path = data({"text": text} for text in ("w1", "w2", "</s>", "w3", "w4"))
    assert "line 3: the tokenizer makes no tokens" in refusal(workshop.model("gpt2"), path)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--metrics blue", '--metrics cannot be "blue"'),
        ("--metrics auc", "--metrics auc does not suit"),
        ("--labels a b", "--labels is for classifiers"),
        ("--predictions_file {0}/out.txt", "must end in .jsonl or .csv"),
        ("--predictions_file {0}/absent/out.csv", "cannot be written"),
        ("--predictions_file {0}/folder.csv", "not a writable file"),
        ("--predictions_file {0}/data.jsonl", "would write over the data"),
        ("--predictions_file {0}/soft.csv", "would write over the data"),
        ("--predictions_file {0}/hard.csv", "would write over the data"),
    ],
)
def test_bad_flags_are_refused_before_the_work(no_weights, data, refusal, tmp_path, flags, said):
    path = data([{"prompt": "w1", "target": "w2"}])
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "soft.csv").symlink_to(path)
    os.link(path, tmp_path / "hard.csv")
    assert said in refusal(no_weights, path, flags.format(tmp_path))


def test_data_in_a_folder_or_a_pattern_is_not_written_over(data, tmp_path):
    path = data(NUMBERED)
    for source in (tmp_path, tmp_path / "*.jsonl"):
        with pytest.raises(InputError, match="write over the data"):
            check_destination(path, source)


def test_a_missing_library_is_named(no_weights, workshop, refusal, evaluated, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    path = workshop.data("pairs")
    message = refusal(no_weights, path)
    assert "pip install sacrebleu." in message
    way_out = message[message.index("--metrics") :].strip(".\n")
    assert "rougeL" in evaluated(workshop.model("t5"), path, f"{way_out} --max_new_tokens 1").scores


@pytest.mark.parametrize(
    ("kind", "metric", "left"),
    [
        ("pairs", "bleu", "loss perplexity"),
        ("pairs", "rouge", "loss perplexity"),
    ],
)
def test_the_way_out_of_a_missing_extra_needs_none_of_it(
    no_weights, workshop, refusal, monkeypatch, kind, metric, left
):
    path = workshop.data(kind)
    for module in ("sacrebleu", "rouge_score"):
        monkeypatch.setitem(sys.modules, module, None)
    message = refusal(no_weights, path, f"--metrics {metric}")
    package = {"bleu": "sacrebleu", "rouge": "rouge-score"}[metric]
    assert message.endswith(f"pip install {package}. Or pass --metrics {left}.\n")


def test_what_is_ignored_skipped_or_cut_is_said(workshop, data, evaluated):
    path = data({"text": text} for text in ("w1 w2 w3 w4", " ", "w1"))
    flags = "--num_beams 2 --skip_bad_records --max_length 3"
    remarks = evaluated(workshop.model("gpt2"), path, flags).remarks
    for said in ("--num_beams has no effect", "1 skipped as broken", "1 of 2 records are cut"):
        assert said in remarks


def test_the_table_needs_no_extra_and_shows_control_codes_as_text(
    classifier, data, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "sklearn.metrics", None)
    path = data([{"text": "w1", "label": "a"}])
    assert main(["evaluate", str(classifier("a", "\x1b[2J")), "--data_path", str(path)]) == 0
    out, err = capsys.readouterr()
    overall, by_class = out.split("\n\n")
    table = dict(map(str.split, overall.splitlines()))
    assert [line.split()[::4] for line in by_class.splitlines()] == [
        ["class", "support"],
        ["a", "1"],
        [r"\x1b[2J", "0"],
    ]
    assert (table["positive_class"], table["auc"]) == (r"\x1b[2J", "undefined")
    assert "\x1b" not in err


def test_a_spreadsheet_finds_no_formula(tmp_path):
    formulas = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "\uff1d1"]
    plain = ["-1", "+1,5e-3", 'a,"b"\r=1\nc', "é"]
    rows = [{"answer": text, "references": [text]} for text in formulas + plain]
    rows[-1]["references"].append("second")
    write_predictions(tmp_path / "out.csv", rows)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = list(csv.DictReader(file))
    expected = [f"'{text}" for text in formulas] + plain
    assert [row["answer"] for row in found] == [row["reference_1"] for row in found] == expected
    assert [row["reference_2"] for row in found[-2:]] == ["", "second"]
