"""What the census costs, and what it does to delta that a run's plan follows from the census.

python -m benchmarks.census
"""

import functools

import numpy as np
import torch
import transformers
from scipy.stats import norm

from truetune.cli.train import PARSER
from truetune.distributed.mesh import Mesh
from truetune.privacy.accounting import noise_for
from truetune.privacy.accounting.epsilon import default_delta, deltas_of_phases
from truetune.privacy.census import Census, noise_for_budget, take_census, with_length
from truetune.privacy.ledger import CensusCharge, Ledger
from truetune.settings.train import TrainSettings
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.run import ModelBundle
from truetune.training.setup.sampling import privacy_plan

E2E_RECORDS = 42_061
# With a private head and two classes, distilbert's plan gains its steps near these counts.
# Near 3,020 it comes to have under four epochs, and its head gets more.
SWITCHES = {1: [15_200], 3: [5_630], 8: [2_420, 3_020]}
COUNTS = (30, 500)


@functools.cache
def distilbert() -> ModelBundle:
    with torch.device("meta"):
        model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    return ModelBundle(model, None, None, None, Mesh())


@functools.cache
def default_plan(epsilon: float, census: Census, delta: float, has_head: bool):
    flags = f"--model_name m --data_path d --target_epsilon {epsilon} --target_delta {delta}"
    settings = TrainSettings.of(PARSER.parse([*flags.split(), "--private_head", str(has_head)]))
    return privacy_plan(distilbert(), settings, census, ResumePoint(), lambda _: None)


def cost(epsilon: float) -> str:
    census = take_census(E2E_RECORDS, ["a"], None, noise_for_budget(epsilon, None), None, None)
    delta, counted = default_delta(E2E_RECORDS), Census(E2E_RECORDS, False, charge=census.charge)
    plan = default_plan(epsilon, counted, delta, has_head=False)
    alone = noise_for(epsilon, plan.mechanism.sample_rate, plan.steps, delta)
    rise = plan.mechanism.noise_multiplier / alone - 1
    return f"threshold {census.threshold:.0f}, training noise {rise:+.1%}"


def true_over_accounted_delta(epsilon: float, count: int, choices: tuple[bool, ...]) -> float:
    """Integrates over the noised count, with the plan that each value of it would bring.

    Of several `choices` of having a head, each value gets the one that is worst for it.
    """
    std, delta = noise_for_budget(epsilon, None), default_delta(count)
    charge = CensusCharge("", std, 0)

    def at(offset: float, epsilon_left: float) -> float:
        counts = [max(round(count + 0.5 + offset * std), 1)]
        if True in choices:  # A label that passes its threshold may switch the plan as well.
            counts = [round(0.95 * count), round(1.05 * count)]
        censuses = [Census(noised, False, charge=charge) for noised in counts]
        plans = [default_plan(epsilon, each, delta, head) for each in censuses for head in choices]
        return worst_delta(plans, 0, epsilon_left)

    return integrated(at, std, epsilon) / Ledger(censuses=(charge,)).delta_left(delta)


def with_the_worst_length(epsilon: float, count: int) -> float:
    """The same ratio, if each value of the noised length brought the worst of three plans."""
    std, delta = noise_for_budget(epsilon, None), default_delta(count)
    counted = Census(count, False, charge=CensusCharge("count", std, 0))
    censuses = [with_length(counted, [length] * count, 512, std, None) for length in (8, 32, 512)]
    plans = [default_plan(epsilon, census, delta, True) for census in censuses]
    noise = censuses[0].length_charge.noise_multiplier
    true = integrated(lambda _, left: worst_delta(plans, 1, left), noise, epsilon)
    return true / counted.ledger.delta_left(delta)


def worst_delta(plans, without: int, epsilon: float) -> float:
    """Leaves out the release at that place in each ledger, which the caller integrates over."""
    ledgers = (plan.ledger_after(plan.steps).all_phases for plan in plans)
    others = (phases[:without] + phases[without + 1 :] for phases in ledgers)
    return max(float(deltas_of_phases(each, np.array([epsilon]))[0]) for each in others)


def integrated(delta_at, std: float, epsilon: float) -> float:
    """`delta_at` takes a Gaussian release's value in deviations, and the epsilon that it leaves."""
    offsets, width = np.linspace(-5, 5, 11, retstep=True)
    removed = sum(norm.pdf(x, 0.5 / std) * delta_at(x, epsilon - x / std) for x in offsets)
    added = sum(norm.pdf(x, -0.5 / std) * delta_at(x, epsilon + x / std) for x in offsets)
    return float(max(added, removed) * width)


def main() -> None:
    for epsilon, switches in SWITCHES.items():
        print(f"epsilon {epsilon}, {E2E_RECORDS:,} records: {cost(epsilon)}", flush=True)
        for count in COUNTS:
            ratio = true_over_accounted_delta(epsilon, count, (False,))
            print(f"  {count:,} records: true delta / the accountant's = {ratio:.3f}", flush=True)
        for count in switches:
            ratio = true_over_accounted_delta(epsilon, count, (False, True))
            print(f"  the worst of a head, steps and both, near {count:,}: {ratio:.3f}", flush=True)
        ratio = with_the_worst_length(epsilon, E2E_RECORDS)
        print(f"  the worst of three lengths: {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
