"""Where rounding is coarser than fp32, a record's pass has a shape that it alone decides."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.models.tiny import WORDS
from truetune.checking.preflight import preflight_check
from truetune.models.padding import depends_on_padding
from truetune.tasks.registry import task_named
from truetune.training.optim.loss_scale import LossScale
from truetune.training.setup.auto_batch_size import limit_that_fits
from truetune.training.setup.engine import gradients_for
from truetune.training.setup.fixed_shapes import rounds_coarsely, with_recurring_shapes

PRIVATE = "--noise_multiplier 0 --global_batch_size 8 --max_steps 1"


@pytest.fixture
def run_on(prepared, tmp_path):
    def run(lengths, flags):
        rows = (json.dumps({"text": " ".join((2 * WORDS)[:length])}) for length in lengths)
        (path := tmp_path / "texts.jsonl").write_text("\n".join(rows))
        return preflight_check(prepared("llama", f"{flags} --data_path {path}"), print)

    return run


def shapes_of(loader, records):
    return {
        record: (batch.shape.rows, batch.tensors["input_ids"].shape[1])
        for batch in loader.micro_batches(records)
        for record in batch.records
    }


def test_a_records_shape_is_the_same_in_any_company(run_on):
    loader = run_on([3, 3, 3, 3, 3, 4, 9, 12, 20, 27], f"{PRIVATE} --bf16 --max_length 30").train
    together = shapes_of(loader, range(10))
    assert [together[record][1] for record in range(10)] == [8] * 6 + [16, 16, 24, 30]
    assert all(shapes_of(loader, [record]) == {record: together[record]} for record in range(10))
    assert all(len(each.records) <= each.shape.rows for each in loader.micro_batches(range(10)))


@pytest.mark.parametrize("flags", [PRIVATE, "--bf16"], ids=["fp32", "ordinary"])
def test_other_runs_pad_no_more_than_they_must(run_on, flags):
    (batch,) = run_on([3] * 8 + [4], flags).train.micro_batches(range(9))
    assert (batch.shape, batch.tensors["input_ids"].shape) == (None, (9, 6))


def test_the_room_that_fits_does_not_depend_on_the_records(run_on):
    runs = [run_on([3] * 9 + more, f"{PRIVATE} --bf16 --batch_size auto") for more in ([], [25])]
    rooms = [limit_that_fits(run, gradients_for(run, LossScale(), print)) for run in runs]
    assert rooms[0] == rooms[1]


def test_sizing_a_pass_leaves_the_models_buffers_alone(prepared):
    run = prepared("llama", "--batch_size auto")
    run.model.register_buffer("calls", torch.zeros(()))
    run.model.register_forward_pre_hook(lambda model, _: model.calls.add_(1) and None)
    limit_that_fits(run, gradients_for(run, LossScale(), print))
    assert run.model.calls == 0


def test_on_a_gpu_a_run_in_fp32_keeps_to_few_shapes_and_gets_the_same_sum(run_on):
    run = run_on([3, 5, 9, 12, 20, 4], PRIVATE)
    on_a_gpu = SimpleNamespace(ranks=SimpleNamespace(device=torch.device("cuda"), world_size=1))
    loader, sums = with_recurring_shapes(replace(run, mesh=on_a_gpu)), []
    assert {width for _, width in shapes_of(loader, range(6)).values()} <= {8, 16, 24}
    for each in (run.train, loader):
        run.model.zero_grad()
        step = gradients_for(replace(run, train=each), LossScale(), print)
        for batch in each.micro_batches(range(6)):
            step.accumulate(batch)
        sums.append(torch.cat([weight.grad.flatten() for weight in run.model.parameters()]))
    torch.testing.assert_close(*sums)


def test_every_source_of_coarse_rounding_is_noticed(prepared, monkeypatch):
    run = prepared("llama", f"{PRIVATE} --use_peft")
    assert not rounds_coarsely(run)
    matmul = torch.backends.cuda.matmul
    usual, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert rounds_coarsely(run)
    finally:
        matmul.fp32_precision = usual
    with monkeypatch.context() as patch:
        patch.setattr(run.model.get_input_embeddings(), "compute_dtype", torch.float16, False)
        assert rounds_coarsely(run)
    run.model.get_input_embeddings().bfloat16()
    assert rounds_coarsely(run)


def test_a_model_that_turns_autocast_on_itself_gets_fixed_shapes(prepared):
    run = prepared("llama", PRIVATE)
    layer = run.model.model.layers[0].mlp
    layer.forward = torch.autocast("cpu", torch.bfloat16)(layer.forward)
    assert preflight_check(run, print).train.buckets


@pytest.mark.parametrize("feels", [False, True])
def test_padding_is_probed_in_fp32_whatever_the_weights_are_held_in(prepared, feels):
    run = prepared("llama")
    model, dtypes = run.model.bfloat16(), set()

    def slightly_by_length(module, given, logits):
        dtypes.add(logits.dtype)
        return logits * (1 + feels * 2e-4 * logits.shape[1])  # which bf16 would round away

    model.lm_head.register_forward_hook(slightly_by_length)
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            depends_on_padding(model, run.tokenizer, task_named("causal_lm"), model.device) == feels
        )
    assert dtypes == {torch.float32}
