import dataclasses
import json
import sys

import datasets
import peft
import pytest
import torch
import transformers
import trl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import truetune
from tests.compat.trainer.scripts import curve
from tests.compat.trainer.test_private import Regressor, point_sets
from tests.models.tiny import LABELS, records
from tests.training.by_hand import flat
from truetune.cli import main
from truetune.errors import InputError
from truetune.settings.arguments import FIELDS


def test_every_field_has_a_fate_and_every_fate_a_field():
    def names(kind):
        return {field.name for field in dataclasses.fields(kind) if field.init}

    assert names(truetune.DPOConfig(load_in_4bit=False)) == FIELDS.keys()
    assert names(trl.DPOConfig) <= names(truetune.DPOConfig)
    assert names(trl.SFTConfig) | names(transformers.Seq2SeqTrainingArguments) <= FIELDS.keys()


def test_sft_config_has_trls_defaults():
    ours, theirs = (library.SFTConfig(use_cpu=True).to_dict() for library in (truetune, trl))
    del theirs["accelerator_config"]
    assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.parametrize("name", ["gradient_checkpointing", "activation_checkpointing"])
@pytest.mark.parametrize(
    ("kind", "wanted"), [(truetune.SFTConfig, False), (truetune.TrainingArguments, True)]
)
def test_either_name_changes_checkpointing_in_a_copy_or_in_place(
    parts, arguments, name, kind, wanted
):
    def checkpoints(args):
        return truetune.Trainer(args=args, **parts("gpt2")).model.is_activation_checkpointing

    args = arguments(kind)
    assert checkpoints(dataclasses.replace(args)) is not wanted
    copy = dataclasses.replace(args, **{name: wanted})
    assert checkpoints(copy) is wanted
    assert json.loads(copy.to_json_string())["activation_checkpointing"] is wanted
    setattr(args, name, wanted)
    assert checkpoints(args) is wanted


@pytest.mark.parametrize("library", [truetune, transformers])
def test_only_fields_that_were_set_are_remarked_on(parts, arguments, capsys, library):
    truetune.Trainer(args=arguments(library.TrainingArguments), **parts("bert"))
    assert capsys.readouterr().out == ""
    args = arguments(library.TrainingArguments, dataloader_num_workers=2)
    truetune.Trainer(args=args, **parts("bert"))
    assert capsys.readouterr().out.endswith("training process: dataloader_num_workers.\n")


def test_a_scripts_own_fields_are_left_to_it(parts, arguments):
    @dataclasses.dataclass
    class Own(truetune.TrainingArguments):
        cache_dir: str = "here"

    args = arguments(Own, cache_dir="there", evaluation_strategy="epoch", warmup_ratio=0.5)
    trainer = truetune.Trainer(args=args, **parts("bert"))
    trainer.train()
    assert curve(trainer.state.log_history, "learning_rate")[:2] == [0, 1e-2 / 5]
    assert len(curve(trainer.state.log_history, "eval_loss")) == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha=5 is not supported"),
        ({"optim": "lion_32bit"}, 'optim cannot be "lion_32bit"'),
        ({"target_delta": 1e-5}, "is for private runs"),
        ({"target_epsilon": 1, "train_sampling_strategy": "sequential"}, "at random"),
        ({"deepspeed": {"gradient_clipping": 2}, "max_grad_norm": 3}, "but max_grad_norm gives 3"),
    ],
)
def test_fields_that_cannot_be_honoured_are_refused(parts, arguments, fields, message):
    with pytest.raises((InputError, truetune.PrivacyError), match=message):
        truetune.Trainer(args=arguments(**fields), **parts("bert"))


def test_a_method_that_would_never_be_called_is_refused(parts, arguments):
    class Sampling(truetune.Trainer):
        def get_train_dataloader(self):
            raise AssertionError

    with pytest.raises(InputError, match=r"Sampling\.get_train_dataloader would never be called"):
        Sampling(args=arguments(), **parts("bert"))


def test_a_stream_is_refused_with_a_way_out(parts, arguments):
    given = parts("bert")
    given["train_dataset"] = given["train_dataset"].to_iterable_dataset()
    with pytest.raises(InputError, match="without streaming"):
        truetune.Trainer(args=arguments(), **given).train()


@pytest.mark.parametrize("averages", [False, True])
def test_early_stopping_ends_with_the_best_weights_though_one_checkpoint_is_kept(
    parts, arguments, averages
):
    scores, weights = iter([0.1, 0.5, 0.2, 0.3, 0.9]), []

    def compute_metrics(_):
        weights.append(flat(trainer.model))
        return {"score": next(scores)}

    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    trainer = truetune.Trainer(
        args=arguments(**every_step, **best, save_total_limit=1, average_weights=averages),
        callbacks=[transformers.EarlyStoppingCallback(2)],
        compute_metrics=compute_metrics,
        **parts("bert"),
    )
    assert trainer.train().global_step == 4
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    saved = type(trainer.model).from_pretrained(trainer.args.output_dir)
    assert torch.equal(flat(saved), weights[1])
    assert not torch.equal(weights[1], weights[3])


def test_resuming_keeps_the_history_the_schedule_and_batch_norms_statistics(arguments, tmp_path):
    def trained(folder, resume=None):
        data, model = point_sets([2] * 12), Regressor(nn.BatchNorm1d)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizers = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        args = arguments(folder=folder, save_strategy="steps", save_steps=4)
        trainer = truetune.Trainer(model, args, train_dataset=data, optimizers=optimizers)
        trainer.train(resume)
        return model.state_dict(), curve(trainer.state.log_history, "loss")

    whole = trained("whole")
    torch.testing.assert_close(trained("rest", tmp_path / "whole" / "checkpoint-4"), whole)


def test_tensorboard_gets_the_curve_outside_the_folder_for_release(parts, arguments, tmp_path):
    trainer = truetune.Trainer(args=arguments(report_to="tensorboard"), **parts("bert"))
    trainer.train()
    events = EventAccumulator(str(tmp_path / "out.run/tensorboard")).Reload().Scalars("train/loss")
    losses = curve(trainer.state.log_history, "loss")
    assert [event.value for event in events] == pytest.approx(losses)
    assert (tmp_path / "out.run/report.html").is_file()


def test_missing_tensorboard_names_the_extra_before_a_model_is_loaded(arguments, monkeypatch):
    for module in ("tensorboard", "tensorboardX"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        truetune.Trainer("no-such-model", arguments(report_to="tensorboard"))


def test_saving_elsewhere_leaves_no_run_folder(arguments, tmp_path):
    trainer = truetune.Trainer(Regressor(), arguments(max_steps=1), None, point_sets([2] * 4))
    trainer.train()
    trainer.save_model(tmp_path / "copy")
    trainer.save_model()
    assert not (tmp_path / "copy/run").exists()
    assert (tmp_path / "out.run/log.jsonl").is_file()


def test_a_classifier_by_name_takes_its_classes_from_the_schema(
    parts, workshop, arguments, tmp_path, capsys
):
    data, name = parts("bert")["train_dataset"], str(workshop.model("bert"))
    with pytest.raises(InputError, match="How many classes"):
        truetune.Trainer(name, arguments(), train_dataset=data)
    data = data.cast_column("label", datasets.ClassLabel(names=LABELS))
    truetune.Trainer(name, arguments(), train_dataset=data).train()
    capsys.readouterr()
    assert main(["generate", str(tmp_path / "out"), "--prompt", "w1"]) == 0
    assert capsys.readouterr().out.split()[0] in LABELS


def test_4_bit_adapters_by_name_are_those_of_the_command_line(workshop, arguments, tmp_path):
    name, rows = str(workshop.model("llama")), records("text")
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    trainer = truetune.Trainer(
        name,
        arguments(),
        train_dataset=rows,
        peft_config=config,
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True),
    )
    trainer.train()
    flags = f"--model_name {name} --data_path {workshop.data('text')} --output_dir {tmp_path}/cli "
    flags += "--use_peft --load_in_4bit --batch_size 4 --learning_rate 1e-2 --adam_epsilon 1e-4"
    assert main(["train", *flags.split(), "--logging_steps", "1", "--use_cpu"]) == 0
    log = map(json.loads, (tmp_path / "cli.run/log.jsonl").read_text().splitlines())
    assert curve(trainer.state.log_history, "loss") == pytest.approx(curve(log, "loss"))


def test_adapters_are_saved_with_a_vocabulary_that_has_grown(parts, workshop, arguments, tmp_path):
    given = parts("llama")
    table = given["model"].resize_token_embeddings(40, mean_resizing=False).weight.detach().clone()
    config = peft.LoraConfig(target_modules=["q_proj"])
    truetune.Trainer(args=arguments(max_steps=1), peft_config=config, **given).train()
    base = transformers.AutoModelForCausalLM.from_pretrained(workshop.model("llama"))
    base.resize_token_embeddings(40, mean_resizing=False)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    assert torch.equal(loaded.get_input_embeddings().weight, table)


def test_a_model_loaded_in_bf16_is_trained_in_fp32(parts, arguments):
    given = parts("llama")
    trainer = truetune.Trainer(args=arguments(), **given | {"model": given["model"].bfloat16()})
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}


def test_predict_gives_each_unlabelled_record_its_row(parts, arguments):
    trainer = truetune.Trainer(args=arguments(), **parts("gpt2") | {"data_collator": None})
    output = trainer.predict([{"input_ids": [5, 6]}, {"input_ids": [7]}])
    assert len(output.predictions) == 2
    assert output.label_ids is None


def test_records_without_names_need_a_collator(arguments):
    data = torch.utils.data.TensorDataset(torch.ones(4, 2, 3), torch.ones(4))
    with pytest.raises(InputError, match=r"train_dataset\[0\] is a tuple"):
        truetune.Trainer(Regressor(), arguments(), None, data).train()


def test_a_method_that_is_not_offered_names_the_way_out(arguments):
    with pytest.raises(AttributeError, match="has no hyperparameter_search: make one Trainer"):
        truetune.Trainer(Regressor(), arguments()).hyperparameter_search()


def test_model_init_does_not_silently_go_on_from_the_last_run(arguments):
    data = point_sets([2] * 4)
    trainer = truetune.Trainer(None, arguments(max_steps=1), None, data, model_init=Regressor)
    trainer.train()
    with pytest.raises(InputError, match="make a new Trainer"):
        trainer.train()
