"""What any release stored opens whole."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.promises.programs import OwnLoop, private_trainer
from tests.promises.stored import (
    NEW_RUN,
    assert_ends_as_unbroken,
    copy_of,
    epsilon_by_opacus,
    epsilon_shown,
    read,
    resume,
)
from truetune.cli import main


@pytest.fixture(autouse=True, params=[1, 2], ids="format_{}".format)
def version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(request.param, tmp_path))
    return request.param


@pytest.fixture
def phases_of_secret(version):
    """What `secret` has spent after so many steps. Format 1 took no census."""
    rate = 5 / read("secret/privacy.json")["records"]
    census = [] if version == 1 else [(20.0, 1.0, 1)]
    return lambda steps: [*census, (2.0, rate, steps)]


def test_a_checkpoint_resumes_to_the_weights_of_the_unbroken_run(capsys):
    resume("seeded", capsys)
    assert_ends_as_unbroken("seeded")


def test_a_classifier_resumes_with_the_classes_that_it_began_with(version, capsys):
    resume("classifier", capsys)
    assert_ends_as_unbroken("classifier")
    expected = ["no", "rare", "yes"] if version == 1 else ["no", "yes"]
    assert read("classifier/truetune.json")["labels"] == expected


def test_a_trainer_resumes_to_the_weights_of_the_unbroken_run(capsys):
    trainer = private_trainer("trainer", 4)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_ends_as_unbroken("trainer")


def test_an_engine_resumes_with_its_weights_its_optimizer_and_what_it_spent():
    loop = OwnLoop()
    loop.load("engine.pt")
    stored = torch.load("engine.pt")["module_state_dict"]
    torch.testing.assert_close(list(loop.model.parameters()), list(stored.values()))
    assert loop.engine.get_epsilon(1e-5) == epsilon_by_opacus((2.0, 0.5, 2))
    loop.train_an_epoch()
    assert loop.engine.get_epsilon(1e-5) == epsilon_by_opacus((2.0, 0.5, 4))
    assert [state["step"] for state in loop.optimizer.state.values()] == [4, 4]


def test_the_ledgers_count_each_step_once_before_and_after_resuming(phases_of_secret, capsys):
    before, after = (epsilon_by_opacus(*phases_of_secret(steps)) for steps in (2, 4))
    for path in ("secret", "shared.json"):
        assert epsilon_shown(path, capsys) == before
    resume("secret", capsys)
    assert read("secret/privacy.json")["epsilon"] == after
    for path in ("secret", "shared.json"):
        assert epsilon_shown(path, capsys) == after


def test_a_finished_model_is_exported_with_its_guarantee_and_nothing_of_its_run(capsys):
    assert main(["export", "secret", "--output_dir", "whole"]) == 0
    assert epsilon_shown("whole", capsys) == epsilon_shown("secret", capsys)
    assert read("whole/privacy.json")["guarantee"] == read("secret/privacy.json")["guarantee"]
    assert all(path.is_file() for path in Path("whole").iterdir())
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not load_file("whole/model.safetensors")[name].equal(
        load_file("model/model.safetensors")[name]
    )


def test_a_private_base_model_is_composed_with_the_new_run(phases_of_secret):
    assert main(["export", "secret", "--output_dir", "whole"]) == 0
    assert main([*NEW_RUN, "--model_name", "whole"]) == 0
    expected = epsilon_by_opacus(*phases_of_secret(2), (2.0, 0.5, 1))
    assert read("new/privacy.json")["epsilon"] == expected


def test_an_ordinary_base_model_is_refused_until_its_data_is_declared(capsys):
    assert main([*NEW_RUN, "--model_name", "ordinary"]) != 0
    assert "without privacy, so no epsilon would hold" in " ".join(capsys.readouterr().err.split())
    assert not Path("new").exists()
    assert main([*NEW_RUN, "--model_name", "ordinary", "--base_model_data", "public"]) == 0
    assert read("new/privacy.json")["epsilon"] == epsilon_by_opacus((2.0, 0.5, 1))
