"""privacy.json covers all that the weights beside it have been through."""

import copy

import pytest
import torch
import transformers

import truetune
from tests.compat.trainer.scripts import curve
from tests.compat.trainer.test_private import Regressor, point_sets, statement_in
from truetune.errors import InputError


def steps_charged(folder):
    return sum(phase["steps"] for phase in statement_in(folder)["phases"])


@pytest.fixture
def trainer_of(arguments):
    def of(model, records=9, callbacks=None, **fields):
        args, data = (
            arguments(**{"max_steps": 2, "num_records": 9} | fields),
            point_sets([2] * records),
        )
        return truetune.Trainer(model, args, None, data, callbacks=callbacks)

    return of


def test_a_second_trainer_adds_to_the_first_ones_epsilon(trainer_of, tmp_path):
    trainer_of(model := Regressor(), noise_multiplier=5).train()
    trainer_of(copy.deepcopy(model), noise_multiplier=5, folder="second").train()
    assert steps_charged(tmp_path / "second") == 4


def test_no_statement_is_given_to_weights_that_another_trainer_changed(trainer_of):
    (first := trainer_of(model := Regressor(), noise_multiplier=5)).train()
    trainer_of(model, folder="second").train()
    with pytest.raises(truetune.PrivacyError, match="weights have changed"):
        first.save_model()


def test_a_model_that_saw_the_records_openly_gets_no_epsilon(trainer_of, tmp_path):
    trainer_of(model := Regressor()).train()
    for records in (9, 8):  # Nothing tells whether other records hold the same people.
        with pytest.raises(truetune.PrivacyError, match=r"already trained .* without privacy"):
            trainer_of(model, records, noise_multiplier=5).train()
    trainer_of(model, records=8, noise_multiplier=5, base_model_data="public").train()
    assert "that run was public" in statement_in(tmp_path / "out")["notes"][0]


def test_no_statement_is_given_to_weights_that_the_script_changed(trainer_of, tmp_path):
    (trainer := trainer_of(model := Regressor(), noise_multiplier=5)).train()
    trainer.save_model(tmp_path / "unchanged")
    next(model.parameters()).data.view(-1)[0] += 1e-3
    with pytest.raises(truetune.PrivacyError, match="weights have changed"):
        trainer.save_model(tmp_path / "changed")
    assert statement_in(tmp_path / "unchanged")["private"]
    assert not (tmp_path / "changed").exists()


def test_a_run_that_goes_on_from_its_checkpoint_is_not_its_own_ancestor(trainer_of, tmp_path):
    trainer = trainer_of(Regressor(), noise_multiplier=5, save_strategy="steps", save_steps=1)
    trainer.train()
    trainer.args.max_steps = 3
    trainer.train(resume_from_checkpoint=True)
    assert steps_charged(tmp_path / "out") == 3


@pytest.mark.parametrize(("stops_after", "charged"), [(0, 2), (1, 4)])
def test_an_interrupted_run_is_charged_once_it_has_changed_the_model(
    trainer_of, tmp_path, stops_after, charged
):
    class Interrupting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == stops_after:
                raise KeyboardInterrupt

    trainer = trainer_of(Regressor(), callbacks=[Interrupting], noise_multiplier=5)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupting)
    trainer.train()
    assert steps_charged(tmp_path / "out") == charged


def test_fields_that_are_set_late_count_or_are_refused(trainer_of, tmp_path):
    trainer = trainer_of(Regressor())
    trainer.args.noise_multiplier, trainer.args.max_steps = 5, 3
    trainer.optimizer = optimizer = torch.optim.Adam(trainer.model.parameters())
    trainer.train()
    assert statement_in(tmp_path / "out")["steps"] == 3
    assert optimizer.state
    trainer.model = Regressor()
    with pytest.raises(InputError, match=r"trainer\.model was changed"):
        trainer.save_model()


def test_a_scripts_schedule_goes_back_to_the_checkpoint(trainer_of, tmp_path):
    trainer = trainer_of(Regressor(), max_steps=4, save_strategy="steps", save_steps=1)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.04)
    trainer.lr_scheduler = transformers.get_linear_schedule_with_warmup(trainer.optimizer, 0, 4)
    trainer.train()
    trainer.train(resume_from_checkpoint=tmp_path / "out" / "checkpoint-2")
    assert curve(trainer.state.log_history, "learning_rate") == [0.04, 0.03, 0.02, 0.01]
