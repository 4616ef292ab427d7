"""Adapters, 4-bit files, a model's own code and revisions, as the model of each command."""

import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from safetensors.torch import load_file, save_model

from tests.distributed import crew
from truetune.cli import main
from truetune.models.for_inference import LoadedModel
from truetune.models.quantised import count_weights
from truetune.models.source import loaded_commit
from truetune.privacy.accounting import epsilon_of

IDS = torch.tensor([[5, 9, 7, 11, 6]])
SGD = "--optim sgd --learning_rate 0.5 --lr_scheduler_type constant --max_grad_norm 0"
PRIVATE = "--noise_multiplier 1 --num_records 10 --global_batch_size 5 --max_steps 2"
OLD, NEW = "a" * 40, "b" * 40

OWN_CODE = """
from pathlib import Path
import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

Path({witness!r}).touch()

class BigramConfig(PreTrainedConfig):
    model_type = "bigram"
    vocab_size: int = 29
    num_hidden_layers: int = 1

class BigramForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = BigramConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, 8)
        self.mix = torch.nn.Linear(8, 8)
        self.lm_head = torch.nn.Linear(8, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **kwargs):
        return CausalLMOutput(logits=self.lm_head(self.mix(self.table(input_ids)).tanh()))
"""


@pytest.fixture
def command(workshop, tmp_path, capsys, monkeypatch):
    """Runs a command line in `tmp_path`, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked on the terminal."))

    def run(line, status=0, kind="text"):
        words = line.split()
        if words[0] in ("train", "plan", "check", "evaluate"):
            words += ["--data_path", str(workshop.data(kind))]
        capsys.readouterr()
        found, said = main(words), "".join(capsys.readouterr())
        assert found == status, said
        return said

    return run


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def stored(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("name", "kind", "flags"),
    [("llama", "text", ""), ("llama", "text", "--load_in_4bit"), ("bert", "labelled", "")],
)
def test_training_on_from_adapters_equals_one_longer_run(command, workshop, name, kind, flags):
    first = f"train --model_name {workshop.model(name)} --use_peft --lora_r 2 {flags} {SGD}"
    command(f"{first} --max_steps 3 --output_dir whole", kind=kind)
    command(f"{first} --max_steps 1 --output_dir first", kind=kind)
    again = f"--model_name first {SGD} --max_steps 2 --lora_r 8 --output_dir second"
    assert "keep their own config: --lora_r" in command(f"train {again}", kind=kind)
    crew.assert_same_weights("second", "whole")
    assert (crew.saved_weights("second") - crew.saved_weights("first")).abs().max() > 1e-3
    assert "LoRA of rank 2" in command(f"plan {again}", kind=kind)


def test_another_tools_adapters_keep_their_added_tokens(command, workshop, tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained(workshop.model("llama"))
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    model = tf.AutoModelForCausalLM.from_pretrained(workshop.model("llama"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained("theirs", save_embedding_layers=True)
    tokenizer.save_pretrained("theirs")
    torch.testing.assert_close(logits(LoadedModel.read("theirs").model), logits(adapted))
    command("train --model_name theirs --max_steps 1 --output_dir out")
    command("export out --output_dir whole")
    assert torch.equal(load_file("whole/model.safetensors")["lm_head.weight"], model.lm_head.weight)


def test_the_epsilons_of_adapters_compose_and_their_base_is_kept(command, workshop, tmp_path):
    base = shutil.copytree(workshop.model("llama"), tmp_path / "base")
    command(f"train --model_name base --use_peft {PRIVATE} --output_dir first")
    command(f"train --model_name first {PRIVATE} --output_dir second")
    first, second = (stored(tmp_path / run / "privacy.json") for run in ("first", "second"))
    assert second["epsilon"] == pytest.approx(epsilon_of(1, 0.5, 4, second["delta"]), rel=1e-3)
    assert second["base_model"] == first["base_model"]
    assert any("the adapters first" in note for note in second["notes"])
    command("export second --output_dir merged")
    over_base = "train --model_name first --max_steps 1 --output_dir base --overwrite_output_dir"
    assert "holds the model that this one is made from" in command(over_base, 2)

    command("train --model_name first --max_steps 1 --output_dir open")
    assert "without privacy" in command(f"train --model_name open {PRIVATE} --output_dir x", 2)
    shutil.copy(tmp_path / "merged" / "model.safetensors", base)
    assert "Restore the base" in command(f"train --model_name first {PRIVATE} --output_dir x", 2)
    shutil.copy(tmp_path / "open" / "adapter_model.safetensors", tmp_path / "first")
    assert "was changed after" in command(f"train --model_name first {PRIVATE} --output_dir x", 2)
    assert "another task" in command("train --model_name open --output_dir x", 2, "labelled")


@pytest.mark.parametrize(
    "options",
    [
        {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["lm_head", "o_proj"]},
        {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
    ],
)
def test_a_stored_4_bit_model_trains_on_its_own_values(prepared, command, workshop, options):
    bnb = pytest.importorskip("bitsandbytes")
    four_bits = tf.BitsAndBytesConfig(load_in_4bit=True, **options)
    theirs = tf.AutoModelForCausalLM.from_pretrained(
        workshop.model("llama"), quantization_config=four_bits, device_map="cpu"
    )
    theirs.save_pretrained("small")
    tf.AutoTokenizer.from_pretrained(workshop.model("llama")).save_pretrained("small")
    plain, packed = tf.AutoModelForCausalLM.from_pretrained(workshop.model("llama")), 0
    for name, weight in theirs.named_parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            shape, state = weight.quant_state.shape, weight.quant_state
            state.shape, packed = torch.Size((shape.numel() // 64, 64)), packed + shape.numel()
            values = bnb.functional.dequantize_4bit(weight.data, state)
            plain.get_parameter(name).data = values.view(shape)

    model = prepared("llama", "--model_name_or_path small").model
    torch.testing.assert_close(logits(model), logits(plain))
    assert count_weights(model)[1] == (packed if options["bnb_4bit_quant_type"] == "nf4" else 0)
    said = command(f"train --model_name small {PRIVATE} --lora_r 2 --output_dir lora")
    assert "LoRA is added" in said
    assert "no effect" not in said
    command("export lora --output_dir merged")
    expected = logits(peft.PeftModel.from_pretrained(plain, "lora"))
    assert not torch.allclose(expected, logits(model), atol=1e-4)
    torch.testing.assert_close(logits(LoadedModel.read("lora").model), expected)
    torch.testing.assert_close(logits(tf.AutoModelForCausalLM.from_pretrained("merged")), expected)


def test_other_quantisations_and_near_misses_are_named(command, workshop, tmp_path):
    folder = shutil.copytree(workshop.model("llama"), tmp_path / "gptq")
    config = stored(folder / "config.json") | {"quantization_config": {"quant_method": "gptq"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "is quantised (gptq)" in command("train --model_name gptq", 2)
    assert "name: org/tiny." in command("generate https://huggingface.co/org/tiny --prompt a", 2)
    flags = "--max_steps 1 --save_steps 1 --output_dir out --revision v1"
    said = command(f"train --model_name {workshop.model('llama')} {flags}")
    assert "--revision has no effect on a folder" in said
    assert "is a checkpoint" in command("train --model_name out.run/checkpoint-1", 2)
    assert "is a run folder" in command("generate out.run --prompt w1", 2)


@pytest.fixture
def own_code(workshop, tmp_path):
    """A model in `tmp_path / "own"`, and the file that appears once its code has run."""
    folder, witness = shutil.copytree(workshop.model("llama"), tmp_path / "own"), tmp_path / "ran"
    (folder / "bigram.py").write_text(OWN_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "BigramConfig", "AutoModelForCausalLM": "BigramForCausalLM"}
    auto_map = {auto: f"bigram.{name}" for auto, name in classes.items()}
    (folder / "config.json").write_text(json.dumps({"model_type": "bigram", "auto_map": auto_map}))
    (folder / "generation_config.json").write_text('{"use_cache": false}')
    torch.manual_seed(0)
    layers = {"table": torch.nn.Embedding(29, 8), "mix": torch.nn.Linear(8, 8)}
    module = torch.nn.ModuleDict(layers | {"lm_head": torch.nn.Linear(8, 29)})
    save_model(module, folder / "model.safetensors", {"format": "pt"})
    return witness


def test_a_models_own_code_runs_only_with_the_flag(command, own_code, tmp_path):
    for line in ("train", "plan", "check", "evaluate", "generate --prompt w1"):
        assert "add --trust_remote_code" in command(f"{line} --model_name own", 2)
    assert not own_code.exists()
    for flags, out in (("", "full"), ("--use_peft --lora_target_modules mix", "lora")):
        trusting = f"--model_name own --trust_remote_code {PRIVATE} {flags} --output_dir {out}"
        command(f"plan {trusting}")
        command(f"train {trusting}")
        assert "add --trust_remote_code" in command(f"export {out} --output_dir x", 2)
        command(f"export {out} --trust_remote_code --output_dir {out}-whole")
        command(f"generate {out} --trust_remote_code --prompt w1 --max_new_tokens 2")
        assert "perplexity" in command(f"evaluate {out}-whole --trust_remote_code")
    assert own_code.exists()
    weights = load_file("full/model.safetensors")
    assert not torch.equal(weights["mix.weight"], load_file("own/model.safetensors")["mix.weight"])
    assert "bigram.py" in stored(tmp_path / "full" / "privacy.json")["sha256"]


def test_sharded_ranks_save_a_models_code_and_go_on_from_adapters(command, own_code, workshop):
    flags = f"{SGD} --max_steps 2 --data_path {workshop.data('text')} --trust_remote_code".split()
    here = own_code.parent
    lora = "--use_peft --lora_modules_to_save lm_head --max_steps 1"
    command(f"train --model_name {workshop.model('llama')} {lora} --output_dir lora")
    for name, file in (("own", "model"), ("lora", "adapter_model")):
        line = ["train", "--model_name", str(here / name), *flags, "--output_dir"]
        assert main([*line, f"{name}-1"]) == 0
        crew.run([*line, here / f"{name}-2", "--fsdp", "full_shard", "--use_cpu"], 2)
        found, expected = (load_file(f"{name}-{n}/{file}.safetensors") for n in (2, 1))
        torch.testing.assert_close(found, expected)
    assert (here / "own-2" / "bigram.py").is_file()


@pytest.fixture
def hub(workshop, tmp_path, monkeypatch):
    """The Hub's cache, in which org/tiny has other weights at the tag v1 than at main."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("v1", OLD), ("main", NEW)):
        (repository / "refs" / name).write_text(commit)
        shutil.copytree(workshop.model("llama"), repository / "snapshots" / commit)
    model = tf.AutoModelForCausalLM.from_pretrained(workshop.model("llama"))
    model.lm_head.weight.data *= -1
    model.save_pretrained(repository / "snapshots" / NEW)
    return repository


@pytest.mark.parametrize("flags", ["", "--load_in_4bit"])
def test_the_commit_that_was_loaded_is_stated_and_loaded_again(command, hub, tmp_path, flags):
    run = f"{PRIVATE} --insecure_privacy_seed 1 --use_peft {flags}"
    command(f"train --model_name org/tiny --revision v1 {run} --output_dir out")
    command(f"train --model_name {hub}/snapshots/{OLD} {run} --output_dir local")
    assert stored(tmp_path / "out/privacy.json")["base_model"]["revision"] == OLD
    assert stored(tmp_path / "out/adapter_config.json")["revision"] == OLD
    assert torch.equal(
        logits(LoadedModel.read("out").model), logits(LoadedModel.read("local").model)
    )
    assert command("evaluate out") == command("evaluate local") != command("evaluate org/tiny")
    (hub / "refs" / "v2").write_text(NEW)
    assert "Leave out --revision" in command("generate out --revision v2 --prompt w1", 2)
    assert 'revision "v9"' in command("evaluate org/tiny --revision v9", 2)


def test_a_resumed_run_keeps_its_commit_when_main_moves(command, hub, tmp_path):
    line = "train --model_name org/tiny --use_peft --save_steps 1 --resume_from_checkpoint"
    command(f"{line} --max_steps 1 --output_dir out")
    (hub / "refs" / "main").write_text(OLD)
    assert NEW in command(f"{line} --max_steps 2 --revision v1 --output_dir out", 2)
    command(f"{line} --max_steps 2 --output_dir out")
    assert stored(tmp_path / "out/adapter_config.json")["revision"] == NEW


def test_the_commit_of_a_scripts_model_is_never_guessed(hub):
    model = tf.AutoModelForCausalLM.from_pretrained("org/tiny", revision="v1")
    assert loaded_commit(model, "org/tiny") is None
    shutil.rmtree(hub / "snapshots" / NEW)
    assert loaded_commit(model, "org/tiny") == OLD
