"""The names that the user docs show, with their signatures, and every flag. One to a line.

To pin what was added: python -m tests.promises.surface > tests/promises/public.txt
"""

import inspect
from dataclasses import fields
from typing import get_type_hints

import transformers

import truetune
import truetune.opacus
from truetune.cli.entry import COMMANDS
from truetune.privacy import accounting
from truetune.settings.options import options_of
from truetune.settings.train import GROUPS

ACCOUNTING = ("Phase", "epsilon_of", "epsilon_of_phases", "noise_for")
METHODS = {
    "Trainer": """train evaluate predict save_model create_model_card push_to_hub compute_loss log
        log_metrics save_metrics save_state add_callback pop_callback remove_callback end""",
    "PrivacyEngine": """make_private make_private_with_epsilon get_epsilon save_checkpoint
        load_checkpoint""",
}
INTERNAL_PARAMETERS = {("truetune.privacy.accounting.noise_for", "spent")}
THEIR_FIELDS = {each.name for each in fields(transformers.Seq2SeqTrainingArguments)}


def _parameters(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name == "self" or (name, each.name) in INTERNAL_PARAMETERS:
            continue
        is_placed = each.kind is each.POSITIONAL_OR_KEYWORD
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={each.default!r}"
        required = " required" * (not default and not stars)
        yield f"{name}({stars}{each.name}{default}){f' at {place}' * is_placed}{required}"


def _of(name, value):
    if not inspect.isclass(value):
        yield from _parameters(name, value)
    elif issubclass(value, Exception):
        yield name
    elif issubclass(value, transformers.TrainingArguments):
        yield name
        ours = (each for each in fields(value) if each.name not in THEIR_FIELDS)
        for each in ours:
            factory = each.default_factory
            yield f"{name}.{each.name}={factory() if callable(factory) else each.default!r}"
    elif value.__name__ != name.rpartition(".")[2]:
        yield f"{name} is {value.__name__}"
    else:
        yield from _parameters(name, value)
        for method in sorted(METHODS.get(value.__name__, "").split()):
            yield from _parameters(f"{name}.{method}", getattr(value, method))


def _flags(command, groups):
    for each in (option for group in groups for option in options_of(group)):
        yield f"{command} --{each.name} {'required' if each.required else f'= {each.default!r}'}"
        yield from (f"{command} --{alias} is --{each.name}" for alias in each.aliases)
        yield from (f"{command} --{each.name} {choice}" for choice in each.choices)


def surface():
    for module, names in (
        (truetune, truetune.__all__),
        (truetune.opacus, truetune.opacus.__all__),
        (accounting, ACCOUNTING),
    ):
        for name in names:
            yield from _of(f"{module.__name__}.{name}", getattr(module, name))
    # The docs show a result's fields, but not the name of its class.
    for function in (truetune.backward_clipped, truetune.check):
        result = get_type_hints(function)["return"]
        properties = inspect.getmembers(result, lambda each: isinstance(each, property))
        names = [each.name for each in fields(result)] + [name for name, _ in properties]
        yield from (f"{function.__name__}().{name}" for name in names if not name.startswith("_"))
    for name, command in COMMANDS.items():
        groups = command.PARSER.groups
        if name != "train" and groups[: len(GROUPS)] == GROUPS:
            groups = groups[len(GROUPS) :]
            yield f"truetune {name} takes the flags of train"
        yield from _flags(f"truetune {name}", groups)


if __name__ == "__main__":
    print(*surface(), sep="\n")
