"""Runs the manual's commands in this process, with tiny models and records in place of its own."""

import csv
import json
import shutil
import timeit
from pathlib import Path

from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser

from tests.models.tiny import records
from truetune.cli import main
from truetune.cli.entry import COMMANDS

_WHAT_DOTS_STAND_FOR = ("--model_name", "gpt2", "--data_path", "train.csv", "--output_dir", "out")
_SHORT_RUN = {
    "train": "--max_steps 2 --use_cpu",
    "synthesize": "--max_steps 2 --use_cpu --count 3 --eval_fraction 0.3",
    "audit": "--max_steps 2 --use_cpu --canaries 50",
    "check": "--use_cpu",
    "plan": "--max_steps 2",
}
_SMALLER_NUMBERS = {"0.1, 1e-5, 100_000": "8, 0.5, 2", "82_000_000": "82"}

# name: (tiny model, its records, flags)
_TRAINED = {
    "private": ("gpt2", "pairs", "--noise_multiplier 2"),
    "lora": ("gpt2", "pairs", "--use_peft"),
    "classifier": ("bert", "labelled", ""),
    "lora_classifier": ("bert", "labelled", "--use_peft"),
}


def truetune_arguments(words):
    """What a command gives to truetune, if it starts that. A launcher must accept its own flags."""
    match words:
        case ["truetune", *arguments] | ["python", "-m", "truetune", *arguments]:
            return _without_dots(arguments)
        case ["srun", *rest] if "torchrun" in rest:
            return truetune_arguments(rest[rest.index("torchrun") :])
        case ["torchrun", *rest]:
            launch = get_args_parser().parse_args(rest)
        case ["accelerate", "launch", *rest]:
            launch = launch_command_parser().parse_args(rest)
        case _:
            return None
    assert (launch.module, launch.training_script) == (True, "truetune")
    return _without_dots(launch.training_script_args)


def parsed(arguments):
    return COMMANDS[arguments[0]].PARSER.parse(arguments[1:]).values


def _without_dots(arguments):
    if "..." not in arguments or arguments[0] == "generate":
        return arguments
    return [arguments[0], *_WHAT_DOTS_STAND_FOR, *(word for word in arguments[1:] if word != "...")]


def _write_records(path, values):
    """In the file's format, under the names that the flags give to the columns."""
    if "labels" in values or "label_column" in values:
        kind, labels = "labelled", values.get("labels") or ("no", "yes")
        rows = [row | {"label": labels[k % len(labels)]} for k, row in enumerate(records(kind))]
    elif path.stem in ("preferences", "held_out_preferences"):
        pairs = records("pairs")
        rows = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "w1"} for r in pairs]
    else:
        rows = records("pairs")
    if "user_column" in values:
        rows = [row | {"user": f"person {k // 2}"} for k, row in enumerate(rows)]
    flag_of = {"completion": "target_column"}
    rows = [
        {values.get(flag_of.get(role, f"{role}_column"), role): cell for role, cell in row.items()}
        for row in rows
    ]
    if ".json" in path.name:
        path.write_text(json.dumps(rows))
        return
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


class Stage:
    """Its commands act on the current folder."""

    def __init__(self, workshop, folder):
        self.workshop, self.folder = workshop, folder

    def trained(self, name):
        """The output folder of a tiny run, made on first use."""
        if not (out := self.folder / name).exists():
            model, kind, flags = _TRAINED[name]
            _write_records(
                data := self.folder / f"{kind}.csv", {"labels": ()} if model == "bert" else {}
            )
            paths = "--model_name", self.workshop.model(model), "--data_path", data
            arguments = [*paths, "--output_dir", out, *f"{flags} {_SHORT_RUN['train']}".split()]
            assert main(["train", *map(str, arguments)]) == 0
        return out

    def run(self, words):
        if words[:3] == ["python", "-m", "timeit"]:
            for large, small in _SMALLER_NUMBERS.items():
                words = [word.replace(large, small) for word in words]
            assert timeit.main(["-r", "1", *words[3:]]) is None
            return
        arguments = truetune_arguments(words)
        assert arguments, f"`{' '.join(words)}` is neither run nor listed in NOT_RUN"
        assert main(self._tiny(arguments)) == 0, " ".join(words)

    def _tiny(self, arguments):
        command, values = arguments[0], parsed(arguments)
        name = values.get("model_name_or_path", "")
        if "out" in (name, *arguments[1:2]) and not Path("out").exists():
            shutil.copytree(self.trained("private"), "out")
        swaps = {}
        if name and not Path(name).exists():
            model = str(self._model_for(name, values))
            if name in arguments:
                arguments = [model if word == name else word for word in arguments]
            else:  # it is in a YAML file
                swaps["model_name_or_path"] = model
        for flag in {"data_path", "eval_data_path"} & values.keys():
            swaps[flag] = Path(Path(values[flag]).name.removesuffix(".gz"))
            is_text_to_label = command == "predict" and "text_column" in values
            _write_records(swaps[flag], values | {"labels": ()} if is_text_to_label else values)
        if "num_processes" in values and command != "plan":  # tests/ranks starts real ranks
            swaps["num_processes"] = 1
        if command == "synthesize" and "data_path" not in values:
            return [*arguments, "--count=3"]
        if command in _SHORT_RUN and "output_dir" in values:  # each example stands for a new run
            shutil.rmtree(values["output_dir"], ignore_errors=True)
        # The last value of a flag is the one that counts.
        flags = [f"--{flag}={value}" for flag, value in swaps.items()]
        if command in _SHORT_RUN and "label_column" in values and "labels" not in values:
            flags += ["--labels", "no", "yes"]  # A census would find too few records of each.
        return [*arguments, *flags, *_SHORT_RUN.get(command, "").split()]

    def _model_for(self, name, values):
        if "labels" in values:
            return self.trained("classifier")
        is_classifier = "label_column" in values and "count" not in values
        families = (family for family in ("llama", "mixtral", "t5") if family in name.lower())
        return self.workshop.model(next(families, "bert" if is_classifier else "gpt2"))
