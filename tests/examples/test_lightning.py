"""The Lightning example takes the plain loop's steps, and spends what Opacus says that it does."""

import pytest
import torch
import transformers
from opacus.accountants import PRVAccountant

from tests.compat.opacus.loops import (
    ALL_TRACED,
    BATCH,
    MAX_NORM,
    RATE,
    RECORDS,
    STEPS,
    Job,
    assert_moved_alike,
    by_definition,
    weights_of,
)
from tests.examples.test_jobs import example
from tests.models.tiny import records

pytestmark = [
    ALL_TRACED,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
script = example("private_lightning")


@pytest.fixture
def arguments(workshop, tmp_path):
    texts = 2 * [pair["prompt"] for pair in records("pairs")]
    rows = [f"{text},{number % 2}" for number, text in enumerate(texts[:RECORDS])]
    (path := tmp_path / "texts.csv").write_text("\n".join(["sentence,label", *rows]))
    flags = f"--model {workshop.model('bert')} --batch_size {BATCH} --epochs 2 --epsilon 2"
    return f"{path} {path} {flags} --max_grad_norm {MAX_NORM} --output_dir {tmp_path}/out".split()


class WithSGD(script.Classifier):
    def ordinary_optimizer(self):
        return torch.optim.SGD(self.parameters(), RATE)


def test_fit_takes_the_plain_loops_steps_on_poisson_draws(arguments, draws):
    options = script.parse(arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    job = Job(
        transformers.AutoModelForSequenceClassification.from_pretrained(options.model),
        script.read_records(options.train_file, tokenizer, options),
        lambda model, batch: model(**batch).loss,
        transformers.DataCollatorWithPadding(tokenizer),
    )
    before, module = job.copy(), WithSGD(job.model, job.loader(), options)
    script.fit(module, job.loader())
    assert len(draws) == 2 * STEPS
    expected = by_definition(before, draws)
    assert_moved_alike(weights_of(job.model), expected, weights_of(before.model))
    opacus = PRVAccountant()
    opacus.history = [(module.trainer.optimizers[0].noise_multiplier, 1 / STEPS, len(draws))]
    assert opacus.get_epsilon(options.delta) == pytest.approx(2, abs=0.02)


def test_the_script_ends_with_epsilon_and_a_model(arguments, tmp_path, capsys):
    script.main(arguments)
    assert "epsilon 2.00" in capsys.readouterr().out
    transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
