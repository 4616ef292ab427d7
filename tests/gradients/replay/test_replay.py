"""A replay gives what the plain loop gives, and to the bit what the trace gives."""

import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from tests.gradients import zoo
from tests.gradients.fused.test_cross_entropy import Writer, fused
from tests.gradients.on_device import in_bf16, quantised_by_transformers, with_dropout
from tests.gradients.replay.replaying import assert_exact, moved_on, recordings_of, warmed
from tests.gradients.small import first_rows, small
from truetune import backward_clipped, gradients
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.fused import dropout
from truetune.gradients.reference import per_example_losses
from truetune.training.setup.auto_batch_size import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
CPU = torch.device("cpu")


@pytest.mark.parametrize("lean", [False, True], ids=["full", "lora, checkpointed"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert", "vit"])
def test_other_batches_and_weights_get_the_plain_loops_sum(name, lean):
    assert_exact(moved_on(warmed(zoo.build(name, lean, lean))), replayed=True)


def test_experts_are_traced_since_the_data_routes_them():
    assert_exact(moved_on(warmed(zoo.build("mixtral"))), replayed=False)


def test_one_example_is_replayed():
    case = warmed(first_rows(small(), 1))
    assert_exact(case._replace(batch={k: v[1:2] for k, v in small().batch.items()}), replayed=True)


def test_4_bit_layers_are_replayed(tmp_path):
    case = quantised_by_transformers(tmp_path, CPU, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert_exact(moved_on(warmed(case)), replayed=True, tolerance=1e-3)


def assert_as_the_trace(case, clipping=Clipping(0.1), memory_limit=None):  # noqa: B008
    engine = build_engine("auto", memory_limit)
    for _ in range(4):
        engine.add_clipped(*case, clipping)
    case, found = moved_on(case), []
    for each in (engine, build_engine("auto", memory_limit)):
        case.model.zero_grad()
        torch.manual_seed(3)
        result = each.add_clipped(*case, clipping)
        assert (result.method, result.replayed) == ("trace", each is engine), (
            engine.recordings.problem
        )
        found.append([zoo.flat_grad(case.model), result.losses, result.norms, torch.rand(1)])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("by_numpy", [False, True], ids=["torch's masks", "NumPy's masks"])
def test_dropout_and_autocast_under_checkpointing(monkeypatch, by_numpy):
    monkeypatch.setattr(dropout, "_LEAST_ELEMENTS", 1 if by_numpy else 1 << 30)
    assert_as_the_trace(in_bf16(with_dropout(zoo.build("gpt2", checkpointing=True)), CPU))


def test_a_second_pass():
    assert_as_the_trace(with_dropout(zoo.build("bert")), memory_limit=2000)


@pytest.mark.parametrize("style", ["flat", "by_layer"])
def test_class_weights_act_after_clipping(style):
    weights = torch.tensor([1.0, 5.0, 0.2])

    def losses_of(model, batch):
        logits = model(batch)
        return per_example_losses(lambda: F.cross_entropy(logits, batch["y"], weights), batch)

    assert_as_the_trace(small()._replace(losses_of=losses_of), Clipping(0.1, style))


def test_the_fused_output_layer_takes_other_numbers_of_targets():
    torch.manual_seed(0)
    ids, labels = torch.randint(20, (2, 5, 7))
    case = warmed(
        zoo.Case(Writer(bias=True), fused, {"ids": ids, "labels": labels, "scale": torch.ones(5)})
    )
    case.batch["labels"] = labels.masked_fill(torch.rand(5, 7) < 0.5, -100)
    assert_exact(case, replayed=True)


def test_metrics_come_from_the_new_batch():
    case = small()
    case = warmed(case._replace(losses_of=lambda m, b: (m(b).sum(1), {"double": 2 * b["y"]})))
    case = moved_on(case)
    result = backward_clipped(*case)
    assert result.replayed
    assert result.metrics["double"].tolist() == (2 * case.batch["y"]).tolist()


def test_an_example_that_is_not_finite_counts_as_zero():
    case = warmed(small())
    case.batch["x"][3] = torch.nan
    case.model.zero_grad()
    assert backward_clipped(*case, 0.1).replayed
    found = zoo.flat_grad(case.model)
    expected = zoo.clipped_sum(zoo.example_gradients(*first_rows(case, 3)), 0.1)
    assert zoo.relative_error(found, expected) < 1e-5


def test_an_error_is_the_models_own_and_adds_nothing():
    case = warmed(small())
    case.model.zero_grad()
    case.batch["y"][2] = 99
    with pytest.raises(IndexError, match="99"):
        backward_clipped(*case)
    assert all(weight.grad is None for weight in case.model.parameters())


def test_what_nothing_reads_is_not_computed():
    case = warmed(small(lambda model, h, batch: (h.detach().erfinv(), h)[1]))
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        assert backward_clipped(*case).replayed
    names = {event.name for event in seen.events()}
    assert "aten::tanh" in names
    assert "aten::erfinv" not in names


def test_a_replay_holds_no_more_memory_than_the_trace():
    def deep(model, h, batch):
        h = h.repeat(1, 400, 1)
        for _ in range(10):
            h = (h * 1.1).sin() + 1
        return h

    case, peaks = small(deep), {}

    def step(_):
        peaks["is replayed"] = backward_clipped(*case).replayed

    traced = peak_bytes(step, 1, CPU) if warmed(case, 1) else None
    warmed(case, 2)
    assert peak_bytes(step, 1, CPU) <= 1.01 * traced
    assert peaks["is replayed"]


def test_a_recording_keeps_no_model_alive():
    def trained():
        model, _, batch = small()
        case = warmed(zoo.Case(model, lambda _, batch: model(batch).sum(1), batch))
        assert backward_clipped(*case).replayed, recordings_of(model).problem
        return weakref.ref(model), weakref.ref(model.first.weight.untyped_storage())

    gone = trained()
    gc.collect()
    gc.collect()  # The first frees the model, and with it the engine.
    assert [each() for each in gone] == [None, None]


def test_the_trace_reads_values_only_where_the_recorder_is_told():
    room = Path(gradients.__file__).parent
    for path in [*room.glob("tracing/**/*.py"), room / "fixed_shapes.py", room / "fused/linear.py"]:
        for line in re.findall(r".*\.(?:tolist|numpy)\(\).*", path.read_text()):
            assert "values_of(" in line or "np." in line, f"{path.name}: {line}"
