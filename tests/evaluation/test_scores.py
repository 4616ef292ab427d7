"""The command against plain transformers, one record at a time, and against `generate`."""

import io
import json
import math
import shutil

import peft
import pytest
import sacrebleu
import torch
import transformers as tf
from rouge_score.rouge_scorer import RougeScorer
from sklearn import metrics

from tests.models.tiny import LABELS, START, STOP, VOCABULARY, WORDS, records, rwkv
from truetune.cli import main
from truetune.models.for_inference import LoadedModel
from truetune.models.generate import ignores_padding

PAIRS = records("pairs")
# Prompts of 1 to 28 tokens, against 32 positions: the long ones leave less room to write.
PROMPTS = [" ".join((2 * WORDS)[n : 2 * n]) for n in (1, 2, 3, 5, 8, 13, 23)] + ["w1 " * 27 + "w2"]


def ids_of(text):
    return [VOCABULARY[word] for word in text.split()]


@torch.no_grad()
def mean_loss(model, rows):
    """Over the targets of all rows, each of which is input ids and labels."""
    counts = [sum(label != -100 for label in labels) for _, labels in rows]
    losses = [model(torch.tensor([ids]), labels=torch.tensor([to])).loss for ids, to in rows]
    return pytest.approx(
        float(torch.stack(losses) @ torch.tensor(counts).float()) / sum(counts), 1e-5
    )


def causal_rows(pairs):
    for pair in pairs:
        prompt = [*ids_of(pair["prompt"]), VOCABULARY["\n"]]
        target = [*ids_of(pair["completion"]), STOP]
        yield prompt + target, [-100] * len(prompt) + target


def generated(model, prompts, flags, capsys, monkeypatch):
    answers = []
    for prompt in prompts:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(prompt.encode())))
        assert main(["generate", str(model), "--use_cpu", *flags.split()]) == 0
        answers.append(capsys.readouterr().out.removesuffix("\n"))
    return answers


def test_plain_text_has_the_loss_of_plain_transformers(workshop, evaluated):
    folder = workshop.model("llama")
    found = evaluated(folder, workshop.data("text"), "--batch_size 4")
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    texts = [[*ids_of(record["text"]), STOP] for record in records("text")]
    rows = [([START, *ids], [-100, *ids]) for ids in texts]
    assert found.scores["loss"] == mean_loss(model, rows)
    assert found.scores["perplexity"] == pytest.approx(math.exp(found.scores["loss"]))
    assert [row["loss"] for row in found.rows] == [mean_loss(model, [row]) for row in rows]
    rounded = evaluated(folder, workshop.data("text"), "--batch_size 4 --bf16").scores["loss"]
    assert 0 < abs(rounded - found.scores["loss"]) < 0.05


def test_a_runs_adapters_are_scored_as_peft_loads_them(flags_for, workshop, evaluated, tmp_path):
    assert main(["train", *flags_for("gpt2", "--use_peft --max_steps 2 --learning_rate 0.05")]) == 0
    found = evaluated(tmp_path / "out", workshop.data("pairs"), "--metrics loss --max_new_tokens 2")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert found.scores["loss"] == mean_loss(model, list(causal_rows(PAIRS)))
    assert set(found.scores) == {"records", "prompts", "tokens", "loss"}


def test_a_conversation_is_scored_on_the_assistants_turns(workshop, evaluated, data, tmp_path):
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "chat")
    template = "{% for turn in messages %}<s>{{ turn.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}<s>{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    turns = zip(["user", "assistant"] * 2, ["w1 w2", "w3", "w4", "w5 w6"], strict=True)
    path = data([{"messages": [{"role": role, "content": text} for role, text in turns]}])
    ids = ids_of("<s> w1 w2 </s> <s> w3 </s> <s> w4 </s> <s> w5 w6 </s>")
    labels = [token if place in (5, 6, 11, 12, 13) else -100 for place, token in enumerate(ids)]
    scores = evaluated(folder, path).scores
    assert scores["tokens"] == 5
    assert scores["loss"] == mean_loss(
        tf.AutoModelForCausalLM.from_pretrained(folder), [(ids, labels)]
    )


def test_records_that_share_a_prompt_are_its_references(workshop, evaluated, data):
    folder = workshop.model("t5")
    extra = [{**PAIRS[k], "completion": " ".join(WORDS[k::2])} for k in (0, 0, 1, 5)]
    found = evaluated(folder, data(PAIRS + extra), "--max_new_tokens 6")
    references = [
        [p["completion"] for p in PAIRS + extra if p["prompt"] == q["prompt"]] for q in PAIRS
    ]
    assert [row["references"] for row in found.rows] == references
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    rows = [[[*ids_of(text), STOP] for text in pair.values()] for pair in PAIRS + extra]
    assert found.scores["loss"] == mean_loss(model, rows)
    sample = evaluated(folder, data(PAIRS + extra), "--max_eval_samples 2 --max_new_tokens 1")
    assert [row["references"] for row in sample.rows] == [references[0], references[5]]
    assert (sample.scores["prompts"], sample.scores["records"]) == (2, 5)


def test_bleu_and_rouge_are_the_libraries_own(workshop, evaluated, data):
    folder = workshop.model("gpt2")
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, answers = tf.AutoTokenizer.from_pretrained(folder), []
    for prompt in map(ids_of, PROMPTS[:4]):
        written = model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
        answers.append(tokenizer.decode(written, skip_special_tokens=True))
    references = [[f"{answer} w0 w1", "w2 w3"][: 1 + k % 2] for k, answer in enumerate(answers)]
    pairs = zip(PROMPTS, references, strict=False)
    path = data({"prompt": prompt, "target": text} for prompt, texts in pairs for text in texts)
    found = evaluated(folder, path, "--max_new_tokens 6")
    assert [row["answer"] for row in found.rows] == answers
    # Repeating a reference changes no BLEU, so it stands in for one that is missing.
    filled = [[texts[0] for texts in references], [texts[-1] for texts in references]]
    assert 0 < found.scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(answers, filled).score)
    each = map(RougeScorer(["rougeL"]).score_multi, references, answers)
    assert found.scores["rougeL"] == pytest.approx(25 * sum(s["rougeL"].fmeasure for s in each))


@pytest.mark.parametrize(
    ("name", "beams", "config", "pads"),
    [
        ("gpt2", 1, {}, True),
        ("llama", 3, {}, True),
        ("t5", 2, {}, True),
        ("gpt2", 1, {"repetition_penalty": 3.0, "min_length": 6, "eos_token_id": 9}, False),
        ("llama_dynamic", 1, {}, False),
    ],
)
def test_batched_answers_are_those_of_generate(
    workshop, evaluated, data, tmp_path, capsys, monkeypatch, name, beams, config, pads
):
    folder = shutil.copytree(workshop.model(name), tmp_path / "model")
    file = folder / "generation_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | config | {"_from_model_config": False})
    )
    flags = f"--max_new_tokens 8 --num_beams {beams}"
    path = data({"prompt": prompt, "completion": " ".join(WORDS)} for prompt in PROMPTS)
    answers = [row["answer"] for row in evaluated(folder, path, f"{flags} --batch_size 5").rows]
    assert answers == generated(folder, PROMPTS, flags, capsys, monkeypatch)
    assert any(answers)
    assert ignores_padding(LoadedModel.read(str(folder))) == pads


def test_a_batch_of_rwkv_does_not_mix_its_rows(
    workshop, evaluated, data, tmp_path, capsys, monkeypatch
):
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "model")
    torch.manual_seed(0)
    rwkv().save_pretrained(folder)
    prompts, flags = [" ".join(WORDS[k : k + 3]) for k in range(5)], "--max_new_tokens 8"
    path = data({"prompt": prompt, "completion": "w1"} for prompt in prompts)
    answers = [row["answer"] for row in evaluated(folder, path, f"{flags} --batch_size 5").rows]
    assert answers == generated(folder, prompts, flags, capsys, monkeypatch)
    assert len(set(answers)) > 1


def test_a_decoder_that_counts_positions_from_the_padding_is_not_padded(workshop, tmp_path):
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "model")
    size = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = tf.TrOCRConfig(vocab_size=len(VOCABULARY), init_std=0.2, **size)
    tf.TrOCRForCausalLM(config).save_pretrained(folder)
    assert not ignores_padding(LoadedModel.read(str(folder)))


def test_a_classifier_has_the_scores_of_scikit_learn(classifier, workshop, evaluated):
    classes = ["red", "blue", "green"]
    folder = classifier(*classes)
    found = evaluated(folder, workshop.data("labelled"), "--batch_size 4")
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = [torch.tensor([[START, *ids_of(r["text"]), STOP]]) for r in records("labelled")]
    chances = torch.cat([model(ids).logits for ids in inputs]).softmax(1).detach().numpy()
    truth = [classes.index(record["label"]) for record in records("labelled")]
    expected = {
        "records": len(truth),
        "loss": metrics.log_loss(truth, chances),
        "accuracy": metrics.accuracy_score(truth, chances.argmax(1)),
        "f1": metrics.f1_score(truth, chances.argmax(1), average="macro"),
        "f1_macro": metrics.f1_score(truth, chances.argmax(1), average="macro"),
        "auc": metrics.roc_auc_score(truth, chances, multi_class="ovr"),
    }
    each = metrics.precision_recall_fscore_support(truth, chances.argmax(1), zero_division=math.nan)
    for name, theirs in zip(classes, zip(*each, strict=True), strict=True):
        ours = list(found.scores["classes"][name].values())
        assert ours == [None if math.isnan(score) else pytest.approx(score) for score in theirs]
    assert found.scores | {"classes": 0} == pytest.approx(expected | {"classes": 0}, 1e-5)
    assert [row["prediction"] for row in found.rows] == [classes[k] for k in chances.argmax(1)]
    assert set(found.rows[0]["probabilities"]) == set(LABELS)
