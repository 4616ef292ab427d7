"""Flags and YAML files parse as Hugging Face users expect, and nothing is silently ignored."""

import pytest

from truetune.cli.train import PARSER
from truetune.errors import InputError
from truetune.settings.groups import OptimizerSettings
from truetune.settings.train import TrainSettings, without_effect

REQUIRED = "--model_name_or_path m --data_path d --output_dir o"


def values(flags):
    return PARSER.parse(flags.split()).values


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--bf16", {"bf16": True}),
        ("--bf16 True --use_peft", {"bf16": True, "use_peft": True}),
        ("--bf16=false", {"bf16": False}),
        ("--evaluation_strategy no", {"eval_strategy": "no"}),
        ("--model_max_length 1_024", {"max_length": 1024}),
        ("--max-seq-length 8", {"max_length": 8}),
        ("--peft_lora_r 4", {"lora_r": 4}),
        ("--weight_decay 0. --max_steps -1", {"weight_decay": 0.0, "max_steps": -1}),
        ("--target_modules q v", {"lora_target_modules": ("q", "v")}),
        ("--target_modules q,v", {"lora_target_modules": ("q", "v")}),
        ("--labels -1 1", {"labels": ("-1", "1")}),
        ("--text_column a.yaml", {"text_column": "a.yaml"}),
    ],
)
def test_flags_parse_as_hugging_faces_do(flags, expected):
    assert values(flags) == expected


def test_yaml_takes_the_same_converters_and_flags_win(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "learning_rate: 2e-5\nevaluation_strategy: no\nlabels: [no, 01]\nseed: 1\nmax_steps: null\n"
    )
    assert values(f"--seed 2 --bf16 {path}") == {
        "learning_rate": 2e-5,
        "eval_strategy": "no",
        "labels": ("no", "01"),
        "seed": 2,
        "bf16": True,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Did you mean --learning_rate"),
        ("seed: many", "seed needs a whole number"),
        ("seed: [1, 2]", "takes one value"),
        ("seed: 1\nlora:\n  r: 2", "line 3: options are not nested"),
        ("seed: 1\ntarget_epsilon:", "line 2: target_epsilon is blank"),
        ("noise_multiplier: null", "line 1: noise_multiplier is blank"),
        ("target_epsilon: ${EPSILON}", "line 1: target_epsilon needs a number"),
        ("target_epsilon: 1\nuser_column: ''", "line 2: user_column is blank"),
        ("target_epsilon: 1\nprivacy_ledger: ~", "line 2: privacy_ledger is blank"),
        ("target_epsilom:", "line 1: target_epsilom is not an option"),
        ("target_epsilon: 1\ntarget-epsilon: 8", "line 2: target_epsilon is given twice"),
        ("max_length:\nseed: 1\nseq_length: 8", "line 3: max_length is .* first on line 1"),
        ("seed: 1\n<<: {target_epsilon: 1}", "line 2: `<<` is not supported"),
        ("seed: 1\n---\ntarget_epsilon: 1", "line 3: a second YAML document"),
        ("output_dir: out\n  target_epsilon:1", "output_dir has target_epsilon inside its value"),
        ("output_dir: >\n  out\n  target_epsilon: 1", "has target_epsilon inside its value"),
        ("- seed", "`flag: value` lines"),
        ("seed: 1\n\tx: 2", "line 2: not valid YAML"),
    ],
)
def test_a_bad_yaml_file_is_refused_by_name(tmp_path, text, message):
    path = tmp_path / "run.yaml"
    path.write_text(text)
    with pytest.raises(InputError, match=f"run.yaml.*{message}"):
        values(str(path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target_eps 8", "Did you mean --target_epsilon"),
        ("--load_in_8bit", "not supported: use --load_in_4bit"),
        ("stray", "unrecognized arguments: stray"),
        ("missing.yaml", "cannot be read"),
        ("--seed", "expected one argument"),
        ("--bf16 maybe", "True or False"),
        ("--max_steps 1.5", "whole number"),
        ("--max_steps 0", "above 0"),
        ("--optim lion", "Choose from: adamw_torch"),
        ("--learning_rate nan", "finite"),
        ("--target_epsilon inf", "finite"),
        ("--target_epsilon 0", "above 0"),
        ("--noise_multiplier -1", "0 or more"),
        ("--target_epsilon 8 --target_delta 1", "below 1"),
        ("--target_epsilon 8 --noise_multiplier 1", "not both"),
        ("--target_delta 1e-5", "would not be private"),
        ("--per_example_max_grad_norm 1", "would not be private"),
        ("--insecure_privacy_seed 0", "would not be private"),
        ("--warmup_steps 3 --warmup_ratio 0.1", "not both"),
        (
            "--global_batch_size 9 --batch_size 2 --gradient_accumulation_steps 4",
            "two of the three",
        ),
        ("--eval_strategy epoch", "Add --eval_data_path"),
        ("--labels a a", "each named once"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        TrainSettings.of(PARSER.parse(f"{REQUIRED} {flags}".split()))


def test_settings_made_in_python_are_validated_too():
    with pytest.raises(InputError, match="--learning_rate must be above 0"):
        OptimizerSettings(learning_rate=-1.0)


@pytest.mark.parametrize(
    ("flags", "unread"),
    [
        ("--lora_r 16", ["--lora_r"]),
        ("--lora_r 16 --use_peft", []),
        ("--optim sgd --adam_beta2 0.9", ["--adam_beta2"]),
        ("--max_steps 3 --num_train_epochs 2", ["--num_train_epochs"]),
        ("--max_steps -1 --num_train_epochs 2", []),
        ("--max_eval_samples 3", ["--max_eval_samples"]),
        ("--eval_data_path e --eval_strategy epoch --eval_steps 2", ["--eval_steps"]),
    ],
)
def test_options_that_will_not_be_read_are_reported(flags, unread):
    given = PARSER.parse(f"{REQUIRED} {flags}".split())
    assert [line.split()[0] for line in without_effect(TrainSettings.of(given), given)] == unread


def test_a_flag_given_twice_takes_the_last_value_and_says_so():
    given = PARSER.parse(["--max_length", "8", "--seq_length", "16"])
    assert given.values == {"max_length": 16}
    assert given.remarks == ("--max_length is given twice; the last value is used.",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target_epsilon", "1", "--target-epsilon=8"], "given twice, as 1.0 and as 8.0"),
        (["--user_column", "patient", "--user_column", "visit"], "--user_column is given twice"),
        (["--target_epsilon", "--bf16"], "--target_epsilon: expected one argument"),
        (["--target_epsilon="], "--target_epsilon is blank"),
        (["--user_column", ""], "--user_column is blank"),
        (["--labels", "a", "b", "--target_epsilon 1"], "--labels has target_epsilon inside"),
        (["--target_modules", "q", "\N{EN DASH}target_epsilon", "1"], "has target_epsilon inside"),
    ],
)
def test_a_slip_in_a_privacy_flag_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        PARSER.parse(arguments)


def test_what_leaves_the_guarantee_in_no_doubt_is_taken(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("---\ntarget_epsilon: 8\nreport_to: null\noutput_dir: runs/target_epsilon:1\n")
    assert values(f"{path} --target_epsilon 1 --target_epsilon 1.0")["target_epsilon"] == 1
