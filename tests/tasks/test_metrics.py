"""Figures that can be checked by hand."""

import math

import pytest
import torch
from sklearn.metrics import roc_auc_score

from truetune.tasks.class_scores import scores_of_choices
from truetune.tasks.classification import auc, f1_scores
from truetune.tasks.text_generation import bleu, rouge


def test_a_missing_reference_is_not_an_empty_one():
    """Every n-gram matches, so BLEU is the brevity penalty: 8 words against 4 + 9."""
    scores = bleu(["a b c d", "e f g h"], [["x y", "a b c d"], ["e f g h i j k l m"]])
    assert scores["bleu"] == pytest.approx(100 * math.exp(1 - 13 / 8))
    assert scores["bleu_signature"].startswith("nrefs:var|case:mixed|eff:no|tok:13a")


def test_rouge_takes_the_best_reference_and_an_empty_answer_gets_nothing():
    scores = rouge(["a b c", ""], [["x", "c a b d e"], ["a"]])
    # Precision and recall: 3/3 and 3/5 of words, 1/2 and 1/4 of pairs, 2/3 and 2/5 in order.
    expected = {"rouge1": 75 / 2, "rouge2": 100 / 3 / 2, "rougeL": 50 / 2}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [("η γάτα είναι εδώ τώρα", "η γάτα είναι εδώ πάλι"), ("我喜欢小猫", "我喜欢小狗")],
)
def test_other_scripts_are_scored_too(answer, reference):
    assert rouge([answer], [[reference]])["rouge1"] == pytest.approx(80)
    precisions = 4 / 5 * 3 / 4 * 2 / 3 * 1 / 2
    assert bleu([answer], [[reference]])["bleu"] == pytest.approx(100 * precisions**0.25)


def f1s(truth, predicted, names, log):
    return f1_scores(scores_of_choices(torch.tensor(predicted), torch.tensor(truth), names), log)


def test_binary_f1_is_that_of_the_second_class():
    scores = f1s([0, 0, 1, 1], [0, 1, 1, 1], ["no", "yes"], pytest.fail)
    macro = pytest.approx((2 / 3 + 0.8) / 2)
    assert scores == {"f1": pytest.approx(0.8), "positive_class": "yes", "f1_macro": macro}


def test_a_class_that_no_record_has_counts_only_if_it_is_predicted():
    said = []
    assert f1s([0, 1], [0, 1], "abc", said.append) == {"f1": 1, "f1_macro": 1}
    assert f1s([0, 1, 1], [0, 1, 2], "abc", pytest.fail)["f1"] == pytest.approx(5 / 9)
    assert f1s([0], [0], "ab", said.append)["f1"] == 0
    assert [line[-2] for line in said] == ["c", "b"]


def test_auc_ranks_predictions_that_all_round_to_certainty():
    logits = torch.tensor([[0, 50.0], [0, 70], [0, 60], [0, 80]])
    assert auc([0, 0, 1, 1], logits, "ab", pytest.fail) == pytest.approx(3 / 4)


def test_auc_leaves_out_absent_classes_and_needs_two():
    said = []
    logits = torch.tensor([[0.5, 0.1, 0.4], [0.3, 0.2, 0.5], [0.4, 0.5, 0.1]]).log()
    assert auc([0, 0, 1], logits, "abc", said.append) == pytest.approx((0.5 + 1) / 2)
    assert auc([1, 1, 1], logits, "abc", said.append) is None
    assert "no record has: c" in said[0]
    assert "undefined" in said[1]


@pytest.mark.parametrize("classes", [2, 7])
def test_auc_equals_scikit_learns_on_probabilities(classes, monkeypatch):
    monkeypatch.setattr("truetune.tasks.classification._LOGITS_AT_ONCE", 50)
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(40, classes, generator=generator)
    logits = logits.round() if classes == 2 else logits  # Equal differences must tie.
    logits, truth = logits.repeat(3, 1), [index * index % 11 % classes for index in range(120)]
    truth[:classes] = range(classes)
    probabilities = logits.double().softmax(1)
    expected = roc_auc_score(
        truth, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr"
    )
    assert auc(truth, logits, range(classes), pytest.fail) == pytest.approx(expected, abs=1e-12)


def test_auc_touches_each_logit_a_fixed_number_of_times():
    def allocated(classes):
        logits = torch.arange(64.0 * classes).view(64, classes).sin()
        with torch.profiler.profile(profile_memory=True) as profile:
            auc([index % classes for index in range(64)], logits, range(classes), pytest.fail)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert allocated(32) < 5 * allocated(8)
