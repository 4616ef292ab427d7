"""Each task goes through every command, and agrees with plain transformers and scikit-learn."""

import copy
import json
from statistics import fmean

import numpy as np
import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers as tf
from PIL import Image
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics

from tests.models.tiny import LABELS
from tests.tasks.jobs import TAGS, model_named, rows_for, write
from truetune.cli import main
from truetune.cli.train import PARSER
from truetune.models.objectives.task_loss import evaluating
from truetune.settings.train import TrainSettings
from truetune.tasks.entities import entities, entity_scores, scores_by_type
from truetune.training.setup.from_flags import prepare

TAGGING, IMAGES = "token_classification", "image_classification"
AUTO = {TAGGING: tf.AutoModelForTokenClassification, IMAGES: tf.AutoModelForImageClassification}
PRIVATE = "--noise_multiplier 0 --global_batch_size 4"


class Job:
    def __init__(self, task, model, workshop, folder, capsys):
        self.task, self.folder, self._capsys = task, folder, capsys
        self.rows, self.out = rows_for(task, folder), folder / "out"
        self.data, self.base = write(folder / "data.jsonl", self.rows), model_named(workshop, model)
        self.flags = f"--model_name {self.base} --data_path {self.data} --output_dir {self.out} "
        self.flags += "--use_cpu --max_steps 2" + ("" if task in AUTO else f" --task {task}")

    def __call__(self, command, status=0):
        self._capsys.readouterr()
        found, (out, err) = main(command.split()), self._capsys.readouterr()
        assert found == status, out + err
        return out if "--json" in command or "generate" in command else out + err

    def plain(self, folder):
        """Each record's logits and loss, by transformers alone."""
        auto = AUTO.get(self.task, tf.AutoModelForSequenceClassification)
        model, results = auto.from_pretrained(folder), []
        if (self.out / "adapter_config.json").exists():
            base = auto.from_pretrained(self.base, config=model.config)
            model = peft.PeftModel.from_pretrained(base, self.out)
        reader = tf.AutoImageProcessor if self.task == IMAGES else tf.AutoTokenizer
        reader, number = reader.from_pretrained(self.out), model.config.label2id
        for row in self.rows:
            kept = slice(None)
            if self.task == IMAGES:
                inputs = reader(Image.open(self.folder / row["image"]), return_tensors="pt")
                labels = number[row["label"]]
            elif self.task == TAGGING:
                inputs = reader(row["tokens"], is_split_into_words=True, return_tensors="pt")
                kept = [inputs.word_ids().index(word) for word in range(len(row["tokens"]))]
                tags = dict(zip(kept, map(number.get, row["ner_tags"]), strict=True))
                labels = [tags.get(place, -100) for place in range(len(inputs.word_ids()))]
            else:
                inputs = reader(row["text"], return_tensors="pt")
                labels = (
                    row["label"] if "label" in row else [1.0 * (k in row["labels"]) for k in number]
                )
            with torch.no_grad():
                output = model(**inputs, labels=torch.tensor([labels]))
            results.append((output.logits[0][kept], output.loss.item()))
        return results

    def expected(self, folder):
        """The scores and the predictions."""
        logits, losses = zip(*self.plain(folder), strict=True)
        loss = sum(losses) / len(losses)
        if self.task == TAGGING:
            truth = [row["ner_tags"] for row in self.rows]
            ours = [[TAGS[k] for k in each.argmax(1)] for each in logits]
            words = [[tag for tags in each for tag in tags] for each in (truth, ours)]
            loss = fmean(losses, list(map(len, truth)))
            scores = {"accuracy": metrics.accuracy_score(*words), **entity_scores(truth, ours)}
        elif self.task == IMAGES:
            ours = [LABELS[each.argmax()] for each in logits]
            scores = {"accuracy": metrics.accuracy_score([r["label"] for r in self.rows], ours)}
        elif self.task == "multi_label":
            pair = [[k in r["labels"] for k in LABELS] for r in self.rows], torch.stack(logits) > 0
            ours = [[k for k, has in zip(LABELS, row, strict=True) if has] for row in pair[1]]
            scores = {
                "accuracy": metrics.accuracy_score(*pair),
                "f1": metrics.f1_score(*pair, average="micro"),
                "f1_macro": metrics.f1_score(*pair, average="macro"),
                "recall": metrics.recall_score(*pair, average="micro"),
            }
        else:
            pair = [row["label"] for row in self.rows], torch.cat(logits).tolist()
            ours = pytest.approx(pair[1], abs=1e-4)
            scores = {
                "mse": metrics.mean_squared_error(*pair),
                "mae": metrics.mean_absolute_error(*pair),
                "r2": metrics.r2_score(*pair),
                "pearson": pearsonr(*pair).statistic,
                "spearman": spearmanr(*pair).statistic,
            }
        return {"loss": loss, **scores}, ours


@pytest.fixture
def job_for(workshop, tmp_path, capsys):
    return lambda task, model: Job(task, model, workshop, tmp_path, capsys)


@pytest.mark.parametrize(
    ("task", "model", "flags"),
    [
        (TAGGING, "byte_roberta", f"{PRIVATE} --use_peft --user_column who"),
        (TAGGING, "byte_gpt2", "--load_best_model_at_end --metric_for_best_model f1"),
        (IMAGES, "resnet", f"{PRIVATE} --use_peft --user_column who"),
        (IMAGES, "dinov2", "--learning_rate 0.01"),
        ("multi_label", "bert", f"{PRIVATE} --user_column who"),
        ("regression", "roberta", f"{PRIVATE} --use_peft"),
    ],
)
def test_a_trained_model_scores_as_it_does_in_plain_transformers(job_for, task, model, flags):
    job = job_for(task, model)
    said = job(f"train {job.flags} {flags} --eval_data_path {job.data}")
    assert "one example at a time" not in said
    assert "matches no layer" not in said
    assert ("BatchNorm's statistics are frozen" in said) == (model == "resnet")
    assert ("with the highest eval_f1" in said) == ("f1" in flags)
    assert json.loads((job.out / "truetune.json").read_text())["task"] == task
    job(f"export {job.out} --output_dir {(whole := job.folder / 'whole')}")
    scores, predictions = job.expected(whole)

    file = job.folder / "predictions.jsonl"
    scoring = f"--data_path {job.data} --use_cpu --json --predictions_file {file}"
    for folder in (job.out, whole) if "peft" in flags else (whole,):
        found = json.loads(job(f"evaluate {folder} {scoring}"))
        assert {name: found[name] for name in scores} == pytest.approx(scores, abs=1e-4)
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        assert [row["prediction"] for row in rows] == predictions
    to = job.folder / "predicted.parquet"
    assert "truetune predict" in said
    job(f"predict {job.out} --data_path {job.data} --output_file {to} --use_cpu")
    assert pq.read_table(to)["prediction"].to_pylist() == predictions
    if task == IMAGES:  # A plain folder, with a broken image.
        (job.folder / "blue/x.png").write_text("broken")
        job(
            f"predict {job.out} --data_path {job.folder}/blue --output_file {to} --skip_bad_records"
        )
        blue = {row["image"][5:]: k for row, k in zip(job.rows[::3], predictions[::3], strict=True)}
        table = pq.read_table(to).to_pylist()
        assert {row["image"]: row["prediction"] for row in table} == blue | {"x.png": None}
    log = (job.folder / "out.run/log.jsonl").read_text().splitlines()
    if task != "regression":
        assert found["classes"] in [json.loads(line).get("classes") for line in log]
        page = (job.folder / "out.run/report.html").read_text()
        assert all(f"<bdi>{name}</bdi>" in page for name in found["classes"])
    if task == "multi_label":
        pair = [
            [[k in e for k in LABELS] for e in c]
            for c in ([r["labels"] for r in job.rows], predictions)
        ]
        expected = metrics.precision_recall_fscore_support(*pair, zero_division=0)
        ours = [[score or 0 for score in each.values()] for each in found["classes"].values()]
        assert np.allclose(ours, np.transpose(expected))
    held_out = [{name: json.loads(line).get(f"eval_{name}") for name in scores} for line in log]
    assert pytest.approx(scores, abs=1e-4) in held_out

    row, predicted = next(
        (a, b["prediction"]) for a, b in zip(job.rows, rows, strict=True) if b["prediction"]
    )
    prompt = (
        str(job.folder / row["image"])
        if task == IMAGES
        else row.get("text") or " ".join(row["tokens"])
    )
    assert main(["generate", str(job.out), "--use_cpu", "--prompt", prompt]) == 0
    answer = job._capsys.readouterr().out
    if task == "regression":
        assert float(answer) == pytest.approx(predicted, abs=1e-4)
    elif task == TAGGING:
        assert answer.split() == list(map("/".join, zip(row["tokens"], predicted, strict=True)))
    else:
        assert answer.split()[::2] == ([predicted] if task == IMAGES else predicted)


@pytest.mark.parametrize(
    ("task", "model"),
    [(TAGGING, "bert"), (IMAGES, "dinov2"), ("multi_label", "llama"), ("regression", "bert")],
)
def test_a_private_run_is_planned_checked_and_audited(job_for, task, model):
    job = job_for(task, model)
    labels = {TAGGING: TAGS, "regression": []}.get(task, LABELS)
    flags = f"{job.flags} --noise_multiplier 2" + f" --labels {' '.join(labels)}" * bool(labels)
    assert "[[" in job(f"plan {flags} {'--device_memory 1GiB' * (task == IMAGES)}")
    assert "trace" in job(f"check {flags}")
    assert "Text canaries" in job(f"audit {flags} --canaries 50 --max_steps 1")


def test_batch_norm_stays_frozen_in_a_private_run_and_under_adapters(job_for):
    job = job_for(IMAGES, "resnet")
    for flags, is_frozen in ((PRIVATE, True), ("--use_peft", True), ("", False)):
        run = prepare(TrainSettings.of(PARSER.parse(f"{job.flags} {flags}".split())), print)
        with evaluating(run.model):
            pass
        for model in (run.model, copy.deepcopy(run.model).eval().train()):
            norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
            assert model.training
            assert {norm.training for norm in norms} == {not is_frozen}
        assert run.train.lengths.tolist() == [[1]] * 12  # 16 by 16 pixels count as one token.


def test_words_that_are_cut_off_or_whose_tag_the_census_dropped_count_as_missed(job_for):
    job = job_for(TAGGING, "bert")
    usual = [{"tokens": ["w1", "w2"], "tags": [tag, tag]} for tag in ["O", "B-x"] * 30]
    write(job.data, [*usual, {"tokens": ["w1", "w2"], "tags": ["B-rare", "O"]}])
    said = job(f"train {job.flags} --noise_multiplier 0.1 --insecure_privacy_seed 1 --max_length 4")
    assert 'No "B-rare" is learnt' in said
    assert json.loads((job.out / "truetune.json").read_text())["labels"] == ["B-x", "O"]
    write(job.data, [{"tokens": ["w1"] * 5, "tags": ["B-rare", "B-rare", "B-x", "O", "B-x"]}])
    scores = json.loads(job(f"evaluate {job.out} --data_path {job.data} --json"))
    assert (scores["words"], scores["accuracy"], scores["recall"]) == (5, 0, 0)
    assert "Remove --task" in job(f"evaluate {job.out} --data_path {job.data} --task regression", 2)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a I-a B-a O I-a I-b", [("a", 0, 2), ("a", 2, 3), ("a", 4, 5), ("b", 5, 6)]),
        (
            "S-a B-a E-a I-a U-a-b L-c",
            [("a", 0, 1), ("a", 1, 3), ("a", 3, 4), ("a-b", 4, 5), ("c", 5, 6)],
        ),
        ("B I O SYM SYM", [("", 0, 2), ("SYM", 3, 4), ("SYM", 4, 5)]),
    ],
)
def test_entities_follow_conlleval(tags, expected):
    assert list(entities(tags.split())) == expected


def test_entity_scores_equal_those_in_seqevals_readme():
    truth = [["O", "O", "O", "B-MISC", "I-MISC", "I-MISC", "O"], ["B-PER", "I-PER", "O"]]
    ours = [["O", "O", "B-MISC", "I-MISC", "I-MISC", "I-MISC", "O"], ["B-PER", "I-PER", "O"]]
    assert entity_scores(truth, ours) == {"f1": 0.5, "precision": 0.5, "recall": 0.5}
    assert scores_by_type(truth, ours) == {
        "MISC": {"precision": 0, "recall": 0, "f1": 0, "support": 1},
        "PER": {"precision": 1, "recall": 1, "f1": 1, "support": 1},
    }
    assert entity_scores(truth, [["O"] * 7, ours[1]]) == {
        "f1": 2 / 3,
        "precision": 1,
        "recall": 0.5,
    }


@pytest.mark.parametrize("privacy", ["", "--target_epsilon 8"])
@pytest.mark.parametrize(
    ("labels", "remedy"),
    [
        ([0.5, 1, 2] * 9, "--task regression"),
        (list(range(18, 60)) * 9, "--task regression"),
        ([["a"], ["a", "b"]], "--task multi_label"),
        (['["a"]', '["a", "b"]'], "--task multi_label"),
    ],
)
def test_measurements_and_lists_are_never_taken_for_classes(job_for, labels, remedy, privacy):
    job = job_for(TAGGING, "bert")
    write(job.data, [{"text": "w1", "label": label} for label in labels])
    assert remedy in job(f"train {job.flags} {privacy}", status=2)


def test_numbered_or_declared_classes_are_classes(job_for):
    job = job_for(TAGGING, "bert")
    for labels, flags in ((list(range(77)) * 5, ""), ([0.5, 1.5], "--labels 0.5 1.5")):
        write(job.data, [{"text": "w1", "label": label} for label in labels])
        assert "sequence classification" in job(f"plan {job.flags} {flags}")
