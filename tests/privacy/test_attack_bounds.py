import json

import pytest
from scipy.stats import norm

from truetune.cli import main
from truetune.privacy.accounting import Phase, epsilon_of_phases
from truetune.privacy.attack_bounds import attack_bounds
from truetune.privacy.ledger import Ledger
from truetune.privacy.model_card import card_of


@pytest.mark.parametrize("noise", [1.0, 4.0, 20.0])
def test_without_sampling_the_bounds_are_just_above_the_best_attack_on_a_gaussian(noise):
    phases, shift = [Phase(noise, 1.0, 4)], 2 / noise
    meaning = attack_bounds(Ledger(tuple(phases)), epsilon_of_phases(phases, 1e-6), "record")
    attack = meaning["membership_attack"]
    assert 0 <= attack["accuracy"] - norm.cdf(shift / 2) < 2e-3
    for rate in attack["true_positive_rates"]:
        assert 0 <= rate["at_most"] - norm.cdf(norm.ppf(rate["false_positive_rate"]) + shift) < 2e-3
    assert meaning["curve"][-1]["delta"] == pytest.approx(1e-6, rel=0.01)


def test_the_card_follows_the_model_and_spares_the_users_own(flags_for, tmp_path):
    def cards(flags):
        assert (
            main(["train", *flags_for("gpt2", f"--max_steps 1 --overwrite_output_dir {flags}")])
            == 0
        )
        return {path.name: path.read_text() for path in (tmp_path / "out").glob("*.md")}

    assert "a coin gets 50%" in cards("--target_epsilon 2 --use_peft")["README.md"]
    statement = json.loads((tmp_path / "out/privacy.json").read_text())
    assert cards("") == {}
    (tmp_path / "out/README.md").write_text("mine")
    both = cards("--noise_multiplier 0")
    assert (both["README.md"], "NO PRIVACY GUARANTEE" in both["PRIVACY.md"]) == ("mine", True)

    statement["base_model"]["name"] = "<img src=x>\n[a](b)"
    assert r"# \<img src=x\> \[a\](b), fine-tuned" in card_of(statement)
