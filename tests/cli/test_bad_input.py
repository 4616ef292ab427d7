"""Bad input gets one message and status 2, before training and without touching the output."""

import shutil

import pytest
import transformers as tf

from truetune.cli import main


@pytest.fixture
def refusal(capsys):
    def message(*arguments):
        capsys.readouterr()
        assert main(arguments) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")
        return line

    return message


@pytest.fixture
def refused_run(refusal, flags_for, tmp_path):
    def message(name, flags):
        line = refusal("train", *flags_for(name, flags))
        assert not (tmp_path / "out").exists()
        return line

    return message


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("gpt2", "--data_path nowhere.csv", "nowhere.csv"),
        ("gpt2", "--eval_data_path nowhere.csv", "nowhere.csv"),
        ("gpt2", "--prompt_column promt", 'no column "promt"'),
        ("gpt2", "--target_epsilom 8", "Did you mean --target_epsilon?"),
        ("gpt2", "--model_name nobody/nothing", '"nobody/nothing" is not a folder'),
        ("gpt2", "--model_name ./no/such/folder", "is not a folder"),
        ("gpt2", "--max_length 2", "no record keeps a target"),
        ("gpt2", "--labels a b", "no label column"),
        ("gpt2", "--use_peft --target_modules c_attn q_proj", 'no layer named "q_proj"'),
        ("gpt2", "--use_peft --target_modules mlp", "name single layers"),
        ("gpt2", "--target_epsilon 1 --target_delta 1e-30", "too small"),
        ("gpt2", "--max_steps 1 --warmup_ratio 0.1", "would not learn"),
        ("gpt2", "--lr_scheduler_type polynomial --warmup_ratio 1", "shorter than the run"),
        ("bert", "--labels red green", 'the label "blue" is not one of'),
        ("bert", "--text_column text", "does not write text"),
        ("t5", "--text_column prompt", "needs pairs"),
    ],
)
def test_a_bad_run_is_refused(refused_run, name, flags, expected):
    assert expected in refused_run(name, flags)


@pytest.mark.parametrize(
    ("second_line", "expected"),
    [('{"prompt": "w1", "comp', "line 2"), ('{"prompt": "w1", "completion": ""}', "is empty")],
)
def test_a_broken_line_is_named(refused_run, tmp_path, second_line, expected):
    good = '{"prompt": "w1", "completion": "w2"}'
    (path := tmp_path / "data.jsonl").write_text(f"{good}\n{second_line}\n{good}\n")
    assert expected in refused_run("gpt2", f"--data_path {path}")


@pytest.mark.parametrize(
    ("files", "content", "expected"),
    [
        ("config.json", None, "holds no config.json"),
        ("config.json", "{", "config of"),
        ("config.json", '{"model_type": "unheard_of"}', "unheard_of"),
        ("model.safetensors", None, "weights of"),
        ("model.safetensors", "cut short", "weights of"),
        ("tokenizer.json tokenizer_config.json", None, "tokenizer"),
        ("adapter_config.json", "{}", "names no base model"),
    ],
)
def test_a_damaged_model_folder_is_refused(
    refused_run, workshop, tmp_path, files, content, expected
):
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "model")
    for name in files.split():
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(content)
    assert expected in refused_run("gpt2", f"--model_name {folder}")


def test_a_tokenizer_that_outgrew_the_model_is_refused(refused_run, workshop, tmp_path):
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "model")
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    tokenizer.save_pretrained(folder)
    assert "resize its embeddings" in refused_run("gpt2", f"--model_name {folder}")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "is not empty"),
        ("--overwrite_output_dir --prompt_column nope", "no column"),
        ("--overwrite_output_dir --model_name {out}", "holds the model that this one is made from"),
        ("--output_dir {out}/privacy.json/deeper", "is a file"),
    ],
)
def test_a_refused_run_leaves_a_full_folder_as_it_was(
    refusal, flags_for, tmp_path, flags, expected
):
    (out := tmp_path / "out").mkdir()
    (out / "privacy.json").write_text("old")
    assert expected in refusal("train", *flags_for("gpt2", flags.format(out=out)))
    assert {path.name: path.read_text() for path in out.iterdir()} == {"privacy.json": "old"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("trian", "Did you mean train?"),
        ("train", "--model_name_or_path is required"),
        ("generate nobody/nothing --prompt a", "is not a folder"),
        ("epsilon", "exactly one of --noise_multiplier and --target_epsilon"),
        ("epsilon nowhere", "does not exist"),
        ("epsilon out --steps 3", "cannot change a finished run"),
        ("epsilon --noise_multiplier 1 --sample_rate 0.1 --steps 3", "Give --target_delta"),
        ("epsilon --noise_multiplier 1 --batch_size 8 --steps 3", "needs --records"),
        ("train --\x1b[2J", "--\\x1b[2J is not an option"),
    ],
)
def test_a_bad_command_is_refused(refusal, arguments, expected):
    assert expected in refusal(*arguments.split())
