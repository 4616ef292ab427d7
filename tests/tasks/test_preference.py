"""Preference tuning gives the update of a plain loop over pairs, with a live reference model."""

import copy
import json
import math
import random
import shutil
from itertools import groupby

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from tests.distributed.crew import assert_same_weights, run
from tests.models.tiny import STOP, WORDS
from tests.tasks.jobs import write
from truetune.cli import main
from truetune.cli.train import PARSER
from truetune.data.example import IGNORE_INDEX
from truetune.settings.train import TrainSettings
from truetune.tasks.preference import answers_of
from truetune.training.setup.from_flags import prepare

PAIRS, STEPS, RATE, NORM, BETA = 8, 2, 0.5, 0.3, 0.4
USUAL = f"--use_cpu --optim sgd --learning_rate {RATE} --lr_scheduler_type constant --beta {BETA} "
USUAL += f"--global_batch_size {PAIRS} --max_steps {STEPS} --max_grad_norm 0"
PRIVATE = f"--noise_multiplier 0 --per_example_max_grad_norm {NORM}"
LORA, FALLING_BACK = "--use_peft --lora_r 2", "one example at a time"


def pairs():
    """Some answers start alike, and the last two are the same."""
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 5)))

    rows = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(PAIRS)]
    rows[0]["rejected"] = f"{rows[0]['chosen']} w3"
    rows[-1]["rejected"] = rows[-1]["chosen"]
    return [row | {"who": f"user {number // 2}"} for number, row in enumerate(rows)]


@pytest.fixture
def flags(workshop, tmp_path):
    def of(model, more="", rows=None, out="out"):
        data = write(tmp_path / "pairs.jsonl", rows or pairs())
        files = f"--model_name {workshop.model(model)} --data_path {data}"
        return f"{files} --output_dir {tmp_path / out} {USUAL} {more}".split()

    return of


def prepared(flags):
    return prepare(TrainSettings.of(PARSER.parse(flags)), print)


def log_prob(model, tokenizer, prompt, answer):
    start = tokenizer(f"{prompt} \n")["input_ids"]
    rest = [*tokenizer(answer, add_special_tokens=False)["input_ids"], STOP]
    logits = model(torch.tensor([start + rest])).logits[0, len(start) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(rest), reduction="sum")


def margin(model, reference, tokenizer, row):
    def reward(answer):
        given = tokenizer, row["prompt"], row[answer]
        return BETA * (log_prob(model, *given) - log_prob(reference, *given).detach())

    return reward("chosen") - reward("rejected")


def looped(start, is_private, by_user=False):
    model, reference = start.model, copy.deepcopy(start.model)
    weights = [each for each in model.parameters() if each.requires_grad]
    units = [list(rows) for _, rows in groupby(pairs(), lambda row: row["who"] if by_user else row)]
    for _ in range(STEPS):
        total = [torch.zeros_like(each) for each in weights]
        for rows in units:
            margins = torch.stack([margin(model, reference, start.tokenizer, r) for r in rows])
            gradient = torch.autograd.grad(-F.logsigmoid(margins).mean(), weights)
            norm = torch.cat([each.flatten() for each in gradient]).norm()
            factor = NORM / norm.clamp(min=NORM) if is_private else 1
            total = [old + factor * new for old, new in zip(total, gradient, strict=True)]
        with torch.no_grad():
            for weight, each in zip(weights, total, strict=True):
                weight -= RATE * each / len(units)
    return model


def assert_saved(model, folder):
    if isinstance(model, peft.PeftModel):
        found = load_file(folder / "adapter_model.safetensors")
        expected = peft.get_peft_model_state_dict(model)
    else:
        found, expected = type(model).from_pretrained(folder).state_dict(), model.state_dict()
    torch.testing.assert_close(found, dict(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("gpt2_dropout", ""),
        ("llama", f"{LORA} --per_device_train_batch_size 3"),
        ("gpt2", PRIVATE),
        ("llama", f"{PRIVATE} --gradient_method reference"),
        ("llama", f"{PRIVATE} --user_column who --gradient_checkpointing"),
        ("llama", f"{PRIVATE} {LORA} --load_in_4bit --gradient_checkpointing"),
        ("mixtral", f"{PRIVATE} --router_aux_loss_coef 0"),
    ],
)
def test_the_update_is_the_plain_loops(flags, tmp_path, capsys, model, more):
    assert main(["train", *flags(model, more)]) == 0
    assert FALLING_BACK not in capsys.readouterr().out
    start = prepared(flags(model, more, out="unused"))
    assert_saved(looped(start, PRIVATE in more, "who" in more), tmp_path / "out")


@pytest.mark.parametrize("more", ["", "--fsdp", f"--fsdp {LORA} --load_in_4bit --user_column who"])
def test_two_ranks_give_the_plain_loops_update(flags, tmp_path, more):
    said = run(["train", *flags("llama", f"{PRIVATE} {more} --gradient_checkpointing")], 2)
    assert FALLING_BACK not in said
    start = prepared(flags("llama", f"{PRIVATE} {more}".replace("--fsdp", ""), out="unused"))
    assert_saved(looped(start, True, "who" in more), tmp_path / "out")


def test_a_resumed_run_keeps_the_reference_that_it_began_with(flags, tmp_path):
    assert main(["train", *flags("gpt2", "--save_steps 1")]) == 0
    resume = f"--resume_from_checkpoint {tmp_path / 'out.run/checkpoint-1'}"
    assert main(["train", *flags("gpt2", resume, out="again")]) == 0
    assert_same_weights(tmp_path / "again", tmp_path / "out")
    swapped = f"{resume} --model_name {tmp_path / 'out'}"
    assert main(["train", *flags("gpt2", swapped, out="swapped")]) == 2


def test_stored_adapters_are_the_reference_in_4_bits_and_without_dropout(
    flags, workshop, tmp_path, capsys
):
    sft = f"train --model_name {workshop.model('llama')} --data_path {workshop.data('pairs')} "
    sft += (
        f"--output_dir {tmp_path / 'sft'} {LORA} --lora_dropout 0.3 --learning_rate 0.1 --use_cpu"
    )
    assert main(sft.split()) == 0
    more = f"--model_name {tmp_path / 'sft'} --use_peft --load_in_4bit --learning_rate 1e-9"
    assert main(["train", *flags("llama", more)]) == 0
    first = json.loads((tmp_path / "out.run/log.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert main(f"export {tmp_path / 'out'} --output_dir {tmp_path / 'whole'}".split()) == 0
    for folder in ("out", "whole"):
        capsys.readouterr()
        main(f"evaluate {tmp_path / folder} --data_path {tmp_path / 'pairs.jsonl'} --json".split())
        assert json.loads(capsys.readouterr().out)["margin"] == pytest.approx(0, abs=1e-4)


def test_an_input_follows_its_instruction(flags):
    start = prepared(
        flags("gpt2", rows=[{"instruction": "w1", "input": "w2", "chosen": "w3", "rejected": "w4"}])
    )
    assert start.tokenizer.decode(start.train.source.items[0].input_ids[0]).split()[:2] == [
        "w1",
        "w2",
    ]


@pytest.mark.parametrize("more", ["", LORA])
def test_held_out_pairs_are_scored_against_the_model_of_the_start(
    flags, workshop, tmp_path, capsys, more
):
    data, out = tmp_path / "pairs.jsonl", tmp_path / "out"
    assert main(["train", *flags("llama", f"{more} --eval_data_path {data}")]) == 0
    capsys.readouterr()
    assert main(f"evaluate {out} --data_path {data} --json".split()) == 0
    auto, tokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    models = auto.from_pretrained(out), auto.from_pretrained(workshop.model("llama"))
    with torch.no_grad():
        margins = torch.stack([margin(*models, tokenizer.from_pretrained(out), r) for r in pairs()])
    expected = {"loss": -F.logsigmoid(margins).mean().item(), "margin": margins.mean().item()}
    expected["accuracy"] = (int((margins[:-1] > 0).sum()) + 0.5) / PAIRS
    assert expected["margin"] > 0.01
    scores = json.loads(capsys.readouterr().out)
    assert scores == pytest.approx(expected | {"records": PAIRS}, abs=1e-4)
    last = json.loads((tmp_path / "out.run/log.jsonl").read_text().splitlines()[-1])
    assert {name: last[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert json.loads((out / "truetune.json").read_text())["task"] == "preference"
    assert main(f"generate {out} --prompt w1 --max_new_tokens 2".split()) == 0
    assert main(f"evaluate {out} --data_path {workshop.data('text')}".split()) == 0


def test_a_reference_that_is_gone_is_asked_for(flags, workshop, tmp_path, capsys):
    base = shutil.copytree(workshop.model("gpt2"), tmp_path / "base")
    assert main(["train", *flags("gpt2"), "--model_name", str(base)]) == 0
    moved = base.rename(tmp_path / "moved")
    command = f"evaluate {tmp_path / 'out'} --data_path {tmp_path / 'pairs.jsonl'}"
    assert main(command.split()) == 2
    assert "--ref_model" in capsys.readouterr().err
    assert main(f"{command} --ref_model {moved}".split()) == 0


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


ASKED = [user("w1"), assistant("w2"), user("w3")]
WHOLE = {"chosen": [*ASKED, assistant("w4")], "rejected": [*ASKED, assistant("w5 w6")]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": [assistant("w4")], "rejected": [assistant("w5 w6")]},
        {"prompt": json.dumps(ASKED), "chosen": "w4", "rejected": "w5 w6"},
        WHOLE,
        WHOLE | {"prompt": "w3"},
    ],
)
def test_each_form_of_turns_learns_only_the_last_answers(flags, workshop, tmp_path, row):
    model = shutil.copytree(workshop.model("llama"), tmp_path / "chat")
    turns = "{% for t in messages %}{{ '<s> ' if t.role == 'user' else 'w0 ' }}{{ t.content }} "
    turns += "{{ '' if t.role == 'user' else '</s> ' }}{% endfor %}"
    (model / "chat_template.jinja").write_text(turns + "{{ 'w0 ' * add_generation_prompt }}")
    start = prepared([*flags("llama", rows=[row]), "--model_name", str(model)])
    answers, decode = answers_of(start.train.source.items[0]), start.tokenizer.decode
    assert decode(answers[0].input_ids) == "<s> w1 w0 w2 </s> <s> w3 w0 w4 </s>"
    learnt = [decode([k for k in each.labels if k != IGNORE_INDEX]) for each in answers]
    assert (learnt, start.task_info.kind) == (["w4 </s>", "w5 w6 </s>"], "chat")


def test_a_long_pair_keeps_one_prompt_and_the_place_where_its_answers_part(flags):
    shared = " ".join(WORDS[:12])
    row = {"question": shared, "good": f"{shared} w20", "bad": f"{shared} w21 {shared}"}
    more = "--chosen_column good --rejected_column bad --max_length 8"
    start = prepared(flags("gpt2", more, [row]))
    answers = [start.tokenizer.decode(e.input_ids) for e in answers_of(start.train.source.items[0])]
    assert answers == ["w8 w9 w10 w11 w20 </s>", "w8 w9 w10 w11 w21 w0 w1 w2"]


def test_a_file_that_also_has_a_completion_needs_the_task_named(flags, capsys):
    rows = [row | {"completion": "w1"} for row in pairs()]
    assert main(["plan", *flags("gpt2", rows=rows)]) == 2
    assert "--beta is for preference tuning" in capsys.readouterr().err
    assert main(["plan", *flags("gpt2", "--task preference --world_size 2 --fsdp", rows)]) == 0
    assert "rejected: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "model", "more", "change", "message"),
    [
        ("train", "gpt2", "", {"rejected": " "}, 'line 8: column "rejected" is empty'),
        ("train", "gpt2", "", {"chosen": [assistant("w1")]}, "as a conversation"),
        ("train", "t5", "", {}, "cannot be tuned on preferences"),
        ("train", "gpt2", "--chosen_column best", {}, 'there is no column "best"'),
        ("train", "gpt2", "--task preference --text_column prompt", {}, "--text_column is for"),
        ("audit", "gpt2", "--target_epsilon 1", {}, "no canaries for preferences"),
    ],
)
def test_bad_input_is_named(flags, capsys, command, model, more, change, message):
    rows = [*pairs()[:-1], pairs()[-1] | change]
    assert main([command, *flags(model, more, rows)]) == 2
    assert message in capsys.readouterr().err
