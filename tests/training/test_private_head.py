"""A default private run of a model with a new head, from the command line to plain transformers."""

import json
import random

import peft
import pytest
import torch
import transformers as tf
from opacus.accountants import PRVAccountant
from safetensors.torch import load_file

from tests.distributed.crew import run
from tests.models.tiny import LABELS, WORDS
from tests.tasks.jobs import TAGS, model_named, rows_for, write
from truetune.cli import main
from truetune.models import head as heads
from truetune.training import private_head
from truetune.training.save import SaveError

SEEDED = "--target_epsilon 50 --insecure_privacy_seed 0 --use_cpu"


@pytest.fixture
def train(workshop, tmp_path, capsys):
    draw = random.Random(0)
    texts = (" ".join([WORDS[k % 2]] * 3 + draw.choices(WORDS[2:], k=k % 3)) for k in range(60))
    rows = [{"text": text, "label": LABELS[k % 2], "who": k // 2} for k, text in enumerate(texts)]
    write(tmp_path / "data.jsonl", rows)

    def command(flags, out="out", name="train", status=0, ranks=None):
        words = f"{name} --model_name {workshop.model('bert')} --data_path {tmp_path}/data.jsonl "
        words = f"{words} --output_dir {tmp_path / out} {flags}".split()
        if ranks:
            return run(words, ranks)
        found, said = main(words), "".join(capsys.readouterr())
        assert found == status, said
        return said

    command.rows = rows
    return command


def statement_in(folder):
    return json.loads((folder / "privacy.json").read_text())


@pytest.mark.parametrize("flags", ["", "--use_peft", "--use_peft --load_in_4bit"])
def test_a_head_alone_learns_and_loads_without_truetune(flags, train, workshop, tmp_path):
    said, out = train(f"{SEEDED} {flags}"), tmp_path / "out"
    assert "the head alone" in said
    if "4bit" in flags:
        assert main(["export", str(out), "--output_dir", str(tmp_path / "merged")]) == 0
        out, flags = tmp_path / "merged", ""
    auto = (
        peft.AutoPeftModelForSequenceClassification
        if flags
        else tf.AutoModelForSequenceClassification
    )
    model, tokenizer = auto.from_pretrained(out), tf.AutoTokenizer.from_pretrained(out)
    names = json.loads((out / "truetune.json").read_text())["labels"]
    logits = (model(**tokenizer(row["text"], return_tensors="pt")).logits for row in train.rows)
    right = [
        names[each.argmax()] == row["label"] for each, row in zip(logits, train.rows, strict=True)
    ]
    assert sum(right) >= 54
    assert statement_in(out)["steps"] == 0


@pytest.mark.parametrize("fails", ["fit_private_head", "save_run"])
def test_a_head_that_is_cut_short_is_paid_for_once(fails, train, tmp_path, monkeypatch):
    def fail(*_):
        raise SaveError("The disk is full.")

    flags = f"--target_epsilon 8 --resume_from_checkpoint --privacy_ledger {tmp_path}/all.json "
    with monkeypatch.context() as patch:
        patch.setattr(f"truetune.training.train.{fails}", fail)
        train(f"{flags} --privacy_budget 8.1", status=1)
    train(flags)
    statement = statement_in(tmp_path / "out")
    assert len(statement["phases"]) == 2
    assert statement["shared_ledger"]["epsilon"] == pytest.approx(statement["epsilon"])


def test_epsilon_covers_the_head_once_and_a_resumed_run_keeps_it(train, tmp_path):
    flags = "--target_epsilon 8 --labels " + " ".join(LABELS) + " --num_records 60 --save_steps 1"
    train(f"{flags} --max_steps 2 --global_batch_size 8")
    before, first = load_file(tmp_path / "out/model.safetensors"), statement_in(tmp_path / "out")
    accountant = PRVAccountant()
    accountant.history = [(first["private_head"]["noise_multiplier"], 1.0, 1)]
    accountant.history.append((first["noise_multiplier"], first["sample_rate"], 2))
    assert first["epsilon"] == pytest.approx(accountant.get_epsilon(first["delta"]), abs=0.03)
    assert 7.9 < first["epsilon"] <= 8
    assert "private head" in (tmp_path / "out/README.md").read_text()

    # The batch size and the length come from the checkpoint.
    train(f"{flags} --resume_from_checkpoint {tmp_path}/out.run/checkpoint-2", out="again")
    after, second = (
        load_file(tmp_path / "again/model.safetensors"),
        statement_in(tmp_path / "again"),
    )
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert second["phases"] == first["phases"]

    # A second run on that model keeps its head, and is charged for both.
    said = train(f"{flags} --max_steps 1 --model_name {tmp_path / 'out'}", out="next")
    assert "private head  " not in said
    assert statement_in(tmp_path / "next")["phases"][0] == first["phases"][0]


def test_sharded_ranks_fit_the_head_of_the_reference(train, tmp_path):
    flags = f"{SEEDED} --user_column who --labels {' '.join(LABELS)} --use_peft --max_steps 1"
    train(f"{flags} --gradient_method reference")
    train(f"{flags} --fsdp", out="sharded", ranks=2)
    one, two = (
        load_file(tmp_path / each / "adapter_model.safetensors") for each in ("out", "sharded")
    )
    assert one.keys() == two.keys()
    for name in (name for name in one if "lora" not in name):
        torch.testing.assert_close(
            one[name], two[name], rtol=1e-2, atol=1e-2 * one[name].abs().max()
        )


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("token_classification", "byte_roberta"),
        ("image_classification", "resnet"),
        ("multi_label", "byte_gpt2"),
        ("regression", "bert"),
    ],
)
def test_the_head_is_fitted_on_what_the_saved_model_computes(
    task, model, workshop, tmp_path, monkeypatch
):
    """The fitted head, on the features that it was given, has the saved model's mean loss."""
    data, fit, losses = (
        write(tmp_path / "data.jsonl", rows_for(task, tmp_path)),
        private_head.fit_head,
        [],
    )

    def watched(parts, link, *others):
        head = fit(parts, link, *others)
        for part in parts:
            logits, targets = (
                torch.nn.functional.linear(part.values, *head)[part.is_row],
                part.targets[part.is_row],
            )
            loss = {"softmax": "cross_entropy", "sigmoid": "binary_cross_entropy_with_logits"}
            each = getattr(torch.nn.functional, loss.get(link, "mse_loss"))(
                logits, targets, reduction="none"
            )
            losses.extend(each.reshape(len(each), -1).mean(1).tolist())
        return head

    monkeypatch.setattr(private_head, "fit_head", watched)
    flags = f"--model_name {model_named(workshop, model)} --data_path {data} --task {task} "
    flags += (
        f"--eval_data_path {data} --output_dir {tmp_path / 'out'} --target_epsilon 50 --use_cpu"
    )
    flags += {"regression": "", "token_classification": f" --labels {' '.join(TAGS)}"}.get(
        task, f" --labels {' '.join(LABELS)}"
    )
    assert main(["train", *flags.split()]) == 0
    last = json.loads((tmp_path / "out.run/log.jsonl").read_text().splitlines()[-1])
    assert last["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=2e-2, abs=1e-3)


@pytest.mark.parametrize("name", heads._DENSE_LAYERS)
def test_the_layers_before_the_output_hand_on_the_mean_or_the_first_token(name):
    kind = getattr(tf, name)
    size = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "vocab_size": 20}
    config = kind.config_class(**size, intermediate_size=8, hidden_dim=8, pooler_hidden_size=16)
    pools, seen = config.model_type in heads._CAN_POOL, []
    torch.manual_seed(0)
    model = kind(heads.with_pooling_layer(config) if pools else config).eval()
    if pools:
        heads.set_pooling_layer(model)
    heads.set_dense_layer(model)
    heads.output_layer(model).register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    ids, mask = torch.tensor([[4, 9, 5, 7, 1]]), torch.tensor([[1, 1, 1, 1, 0]])
    states = model(ids, attention_mask=mask, output_hidden_states=True).hidden_states[1][0]
    expected = states[:4].mean(0) if pools else states[0]
    assert torch.corrcoef(torch.stack([expected, seen[0]]))[0, 1] > 0.998


def test_a_sentence_transformer_is_pooled_as_it_was_trained(train, workshop, tmp_path):
    base = tmp_path / "base"
    for part in (tf.AutoModel, tf.AutoTokenizer):
        part.from_pretrained(workshop.model("bert")).save_pretrained(base)
    (base / "1_Pooling").mkdir()
    (base / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    assert "one more layer" in train(f"{SEEDED} --model_name {base} --max_steps 1")
    old, new = (tf.AutoModel.from_pretrained(each) for each in (base, tmp_path / "out"))
    assert len(new.encoder.layer) == len(old.encoder.layer) + 1
    assert not new.encoder.layer[-1].attention.self.query.weight.any()
    assert torch.equal(*(each.embeddings.word_embeddings.weight for each in (old, new)))
    assert not torch.equal(*(each.encoder.layer[0].output.dense.weight for each in (old, new)))


@pytest.mark.parametrize(
    ("flags", "shown", "hidden"),
    [
        ("--target_epsilon 3", "no steps", "batch size"),
        ("--target_epsilon 3 --num_records 5000", "then steps", "are enough"),
        ("--target_epsilon 8 --num_records 900000", "1% of the records are enough", "no steps"),
        ("--target_epsilon 3 --learning_rate 1e-3", "batch size", "head"),
        ("--target_epsilon 3 --private_head False", "batch size", "head"),
        ("--target_epsilon 3 --device_memory 1GiB", "mostly noise", "then steps"),
        ("--noise_multiplier 1", "batch size", "Why"),
    ],
)
def test_the_plan_gives_the_recipe_and_its_reasons(flags, shown, hidden, train, tmp_path):
    said = train(f"{flags} --labels {' '.join(LABELS)}", name="plan").replace(str(tmp_path), "")
    assert shown in said
    assert hidden not in said


def test_the_clipping_norm_is_measured_and_a_resumed_run_keeps_it(train, tmp_path):
    flags = "--target_epsilon 1000 --max_steps 1 --global_batch_size 60 --save_steps 1 "
    flags += "--warmup_steps 0 --learning_rate 1e-9 --private_head"
    train(flags)
    model = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    tokenizer, norms = tf.AutoTokenizer.from_pretrained(tmp_path / "out"), []
    weights = [w for n, w in model.bert.named_parameters() if "_embed" not in n and "pool" not in n]
    for row in train.rows:
        label = torch.tensor([model.config.label2id[row["label"]]])
        loss = model(**tokenizer(row["text"], return_tensors="pt"), labels=label).loss
        norms.append(torch.nn.utils.get_total_norm(torch.autograd.grad(loss, weights)))
    norm = statement_in(tmp_path / "out")["max_grad_norm"]
    low, high = torch.stack(norms).quantile(torch.tensor([0.6, 0.9]))
    assert norm != 0.1
    assert low / 2 < norm < high * 2
    train(f"{flags} --resume_from_checkpoint {tmp_path}/out.run/checkpoint-1", out="again")
    assert statement_in(tmp_path / "again")["max_grad_norm"] == norm


def test_a_head_that_cannot_be_had_is_refused(train):
    assert "share of --target_epsilon" in train("--noise_multiplier 0 --private_head", status=2)


def test_a_short_run_gives_its_head_more_of_the_budget(prepared):
    def noise_of_the_head(flags):
        flags += f" --target_epsilon 3 --num_records 5000000 --labels {' '.join(LABELS)}"
        return prepared("bert", flags).privacy.head.charge.noise_multiplier

    one_epoch, ten_epochs = noise_of_the_head(""), noise_of_the_head("--num_train_epochs 10")
    assert (ten_epochs / one_epoch) ** 2 == pytest.approx(3, rel=1e-3)
