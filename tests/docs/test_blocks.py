"""Every fenced block of the manual runs at tiny size, or is listed here with the reason why not."""

import ast
import json
import re
import sys
import tomllib
from pathlib import Path

import peft
import pytest
import torch
import transformers

import truetune
from tests.docs.pages import BLOCKS, ROOT, blocks_in
from tests.docs.stage import Stage, parsed, truetune_arguments
from tests.models.tiny import RECORDS, VOCABULARY
from truetune.cli import main

NOT_RUN = {
    r"make \S+( \w+=\S+)?$": "it installs, fetches a model, needs a GPU or is this test suite",
    r"pip install ": "it needs the network",
    r"pytest tests/": "it is a part of this test suite",
    r"python (-m )?benchmarks[./]": "it takes from minutes to hours, on real models",
    r"srun ": "it needs a SLURM cluster",
}


def written_in(*languages):
    blocks = [block for block in BLOCKS if block.language in languages]
    return pytest.mark.parametrize("block", blocks, ids=str)


@pytest.fixture(scope="session")
def stage(workshop, tmp_path_factory):
    return Stage(workshop, tmp_path_factory.mktemp("stage"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # timeit adds to it


def is_listed(words):
    return any(re.match(pattern, " ".join(words)) for pattern in NOT_RUN)


def assert_its_names_exist(words):
    match words:
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", *wanted]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            for extras in re.findall(r"\[(.*?)\]", " ".join(wanted)):
                assert set(extras.split(",")) <= project["optional-dependencies"].keys()
        case ["pytest", path, *_]:
            assert (ROOT / path).exists()
        case ["python", "-m", script, *flags] | ["python", script, *flags]:
            source = (ROOT / f"{script.removesuffix('.py').replace('.', '/')}.py").read_text()
            named = [flag for flag in flags if flag[:2] == "--" and " " not in flag]
            assert not [flag for flag in named if f'"{flag}"' not in source]
        case _:
            assert parsed(truetune_arguments(words))


def assert_stored_fields_are_described():
    described = (ROOT / "docs/formats.md").read_text()
    for path in Path().rglob("*.json"):
        if "format_version" in (stored := json.loads(path.read_text())):
            assert not [field for field in stored if f"`{field}`" not in described], path


@written_in("sh")
def test_commands_run(block, stage):
    for config in blocks_in(block.page):
        if config.language == "yaml":
            Path(name_of(config)).write_text(config.text)
    for words in block.commands:
        if is_listed(words):
            assert_its_names_exist(words)
        else:
            stage.run(words)
    assert_stored_fields_are_described()


def name_of(config):
    return config.text.splitlines()[0].removeprefix("# ")


@written_in("yaml")
def test_a_config_opens_with_its_name_and_a_command_uses_it(block):
    scripts = [each for each in blocks_in(block.page) if each.language == "sh"]
    assert any(name_of(block) in words for script in scripts for words in script.commands)


def names_for_snippets(workshop):
    """What the snippets take the reader to have."""
    model = transformers.AutoModelForCausalLM.from_pretrained(workshop.model("gpt2")).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(workshop.model("gpt2"))
    tokenizer.pad_token = tokenizer.eos_token
    tokens = torch.randint(len(VOCABULARY), (RECORDS, 6), generator=torch.Generator())
    train = [{"input_ids": row, "labels": row} for row in tokens]

    def losses_of(model, batch):
        logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
        targets = batch["labels"][:, 1:]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none").mean(1)

    return {
        **{module.__name__: module for module in (json, peft, torch, transformers, truetune)},
        "Path": Path,
        "model": model,
        "tokenizer": tokenizer,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "train": train,
        "pairs": [{"prompt": "w1 ", "chosen": "w2 ", "rejected": "w3 "}] * RECORDS,
        "loader": torch.utils.data.DataLoader(train, batch_size=RECORDS // 2),
        "batch": torch.utils.data.default_collate(train[:3]),
        "losses_of": losses_of,
    }


def run_that_is_read_by(statement):
    """One snippet loads `out` as the folder of three kinds of run."""
    if "from_pretrained" not in statement and "truetune.json" not in statement:
        return None
    if "AutoPeftModelForCausalLM" in statement:
        return "lora"
    return "private" if "AutoModelForCausalLM" in statement else "lora_classifier"


@written_in("python")
def test_snippets_run(block, stage, workshop):
    names = names_for_snippets(workshop)
    for statement in map(ast.unparse, ast.parse(block.text).body):
        if run := run_that_is_read_by(statement):
            statement = statement.replace("'out", f"'{stage.trained(run)}")
        exec(statement, names)


@written_in("json")
def test_each_record_can_be_trained_on(block, workshop):
    for number, line in enumerate(block.text.splitlines()):
        Path("records.jsonl").write_text(line)
        flags = f"--data_path records.jsonl --output_dir out{number} --max_steps 1 --use_cpu"
        assert main(["train", "--model_name", str(workshop.model("gpt2")), *flags.split()]) == 0


@written_in("text")
def test_the_message_is_that_of_an_empty_cell(block, workshop, capsys):
    Path("train.csv").write_text("mr,ref\n" + "w1,w2\n" * 212 + "w1,\n")
    flags = "--data_path train.csv --prompt_column mr --target_column ref --output_dir out"
    assert main(["train", "--model_name", str(workshop.model("gpt2")), *flags.split()]) == 2
    assert block.text in capsys.readouterr().err


def test_no_block_is_in_a_language_that_nothing_runs():
    known = ("sh", "yaml", "python", "json", "text")
    assert not [str(block) for block in BLOCKS if block.language not in known]


def test_a_command_that_is_neither_run_nor_listed_fails(stage):
    words = ["sh", "new.sh"]
    assert not is_listed(words)
    with pytest.raises(AssertionError, match="neither run nor listed"):
        stage.run(words)
