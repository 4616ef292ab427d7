"""`truetune generate` on a file of prompts and in a conversation, beside plain transformers."""

import csv
import io
import shutil
import sys

import pytest
import transformers as tf

from truetune.cli import main

TEMPLATE = (
    "{% for t in messages %}{{ {'system': 'w9', 'user': '<s>'}.get(t.role, 'w0') }} "
    "{{ t.content }} {% endfor %}{{ 'w0 ' * add_generation_prompt }}"
)


@pytest.fixture
def model(workshop, tmp_path):
    folder = shutil.copytree(workshop.model("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def generate(capsys, monkeypatch):
    def run(model, flags, typed="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        capsys.readouterr()
        found = main(f"generate {model} --max_new_tokens 3 --use_cpu {flags}".split())
        out, run.said = capsys.readouterr()
        assert found == status, run.said
        return out

    return run


def test_a_file_gets_one_row_for_each_prompt(model, generate, tmp_path):
    prompts = ["w1", "w2 w3 w4", "w1", "w5 w6"]
    lines = ["id,Question", *(f"{k},{prompt}" for k, prompt in enumerate(prompts))]
    (tmp_path / "in.csv").write_text("\n".join(lines))

    def answers(more=""):
        generate(model, f"--data_path {tmp_path}/in.csv --output_file {tmp_path}/out.csv {more}")
        with (tmp_path / "out.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        assert [row["Question"] for row in rows] == prompts
        return [row["prediction"] for row in rows]

    assert "\n".join([*answers(), ""]) == generate(model, "", "\n".join(prompts))
    sampled = answers("--do_sample --seed 1")
    assert answers("--do_sample --seed 1") == sampled != answers("--do_sample --seed 2")


def test_a_conversation_remembers_its_turns_until_they_no_longer_fit(model, generate):
    tokenizer = tf.AutoTokenizer.from_pretrained(model)
    plain, turns, expected = tf.AutoModelForCausalLM.from_pretrained(model), [], ""
    said = ["w1", "w2 w3", "w4", "w5 w6", "w7", "w8", "w10"]

    def inputs():
        whole = [{"role": "system", "content": "w11"}, *turns]
        return tokenizer.apply_chat_template(whole, add_generation_prompt=True, return_tensors="pt")

    for text in said:
        turns.append({"role": "user", "content": text})
        while (length := inputs()["input_ids"].size(1)) > 32 - 3:
            del turns[:2]
        written = plain.generate(**inputs(), max_new_tokens=3)[0, length:]
        turns.append({"role": "assistant", "content": tokenizer.decode(written, True)})
        expected += f"{turns[-1]['content']}\n"
    assert (
        generate(model, "--chat --system_prompt w11 --prompt w1", "\n".join(said[1:])) == expected
    )
    assert generate.said.count("no longer sees its start") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chat", "has no chat template"),
        ("--system_prompt w1", "Add --chat"),
        ("--output_file out.csv", "Add --data_path"),
        ("--data_path in.csv", "--output_file is required"),
        ("--data_path in.csv --chat", "Remove --prompt and --chat"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(workshop, generate, flags, message):
    generate(workshop.model("gpt2"), flags, "w1", status=2)
    assert message in generate.said
