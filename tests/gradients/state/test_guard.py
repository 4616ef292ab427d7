"""Data written into a model is refused on both paths; state that holds no data is not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from tests.gradients.small import (
    STEPS,
    WIDTH,
    assert_equals_the_loop,
    collector,
    first_rows,
    small,
)
from truetune import PrivacyError, backward_clipped

PATHS = {
    "trace": backward_clipped,
    "loop": lambda *case: backward_clipped(*case, gradient_method="reference"),
    "one_example": lambda m, losses_of, b: backward_clipped(m, losses_of, first_row(b)),
}
WRITES, writes = collector()


def first_row(batch):
    return {name: values[:1] for name, values in batch.items()}


def mean_of(h):
    return h.detach().mean((0, 1))


def assert_refused_and_unchanged(path, case, message):
    tensors = case.model.state_dict(keep_vars=True)
    values = copy.deepcopy(case.model.state_dict())
    with pytest.raises(PrivacyError, match=message):
        PATHS[path](*case)
    after = case.model.state_dict(keep_vars=True)
    assert list(after) == list(tensors)
    assert all(after[name] is tensor for name, tensor in tensors.items())
    assert_close(case.model.state_dict(), values, rtol=0, atol=0)
    assert all(weight.grad is None for weight in case.model.parameters())


@writes
def in_place(m, h):
    m.seen.lerp_(mean_of(h), 0.1)


@writes
def in_part(m, h):
    m.seen[2] = h.detach().max()


@writes
def by_rebinding(m, h):
    m.seen = mean_of(h)


@writes
def by_registering(m, h):
    m.register_buffer("seen_later", mean_of(h))


@writes
def by_assigning_data(m, h):
    m.seen.data = mean_of(h)


@writes
def by_swapping_storage(m, h):
    m.seen.set_(mean_of(h))


@writes
def after_a_resize(m, h):
    m.seen.resize_(2 * WIDTH).copy_(mean_of(h).repeat(2))


@writes
def by_out(m, h):
    torch.mean(h.detach(), (0, 1), out=m.seen)


@writes
def by_foreach(m, h):
    torch._foreach_add_([m.seen], [mean_of(h)])


@writes
def at_places_that_the_data_chose(m, h):
    m.seen[h.argmax(-1)] = 1


@writes
def through_item(m, h):
    m.seen.fill_(h.max().item())


@writes
def through_a_list(m, h):
    m.seen = torch.tensor(mean_of(h).tolist())


@writes
def through_numpy(m, h):
    view = m.seen.numpy()
    view += mean_of(h).numpy()


@writes
def through_a_branch(m, h):
    if h.std(1).max() > 0:
        m.seen += 1


@writes
def as_a_view_that_the_data_chose(m, h):
    m.seen = m.seen[: int(h.std(1).max() > 0)]


@writes
def in_inference_mode(m, h):
    with torch.inference_mode():
        F.batch_norm(h.flatten(0, 1), m.seen, torch.ones(WIDTH), training=True)


@writes
def in_the_backward_pass(m, h):
    h.register_hook(lambda gradient: (m.seen.add_(gradient.abs().amax((0, 1))), None)[1])


@writes
def from_a_sum_of_gradients(m, h):
    h.register_hook(lambda gradient: (m.seen.copy_(gradient.sum((0, 1))), None)[1])


@writes
def by_rebinding_to_a_sum_of_gradients(m, h):
    h.register_hook(lambda gradient: setattr(m, "seen", gradient.sum((0, 1))))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", WRITES)
def test_data_written_to_a_buffer_is_refused(name, path):
    case = small(lambda m, h, b: (WRITES[name](m, h), h)[1], seen=torch.arange(float(WIDTH)))
    assert_refused_and_unchanged(path, case, r"the model \(Small\) updates `seen")


def data_dependent_start(m, h, b):
    m.inner.bias.data.copy_(-mean_of(h))
    return m.inner(h)


LEARNERS = {
    "parameter": (data_dependent_start, None, r"inner \(Linear\) updates `bias`"),
    "batch_norm": (
        lambda m, h, b: m.layer(h),
        nn.BatchNorm1d(STEPS),
        r"layer \(BatchNorm1d\).*GroupNorm",
    ),
    "instance_norm": (
        lambda m, h, b: m.layer(h),
        nn.InstanceNorm1d(STEPS, track_running_stats=True),
        r"layer \(InstanceNorm1d\) updates `running_mean`",
    ),
    "max_norm": (
        lambda m, h, b: h + m.layer(b["y"])[:, None],
        nn.Embedding(3, WIDTH, max_norm=0.1),
        r"layer \(Embedding\).*max_norm",
    ),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", LEARNERS)
def test_a_layer_that_learns_from_data_is_refused_by_name(name, path):
    middle, layer, message = LEARNERS[name]
    assert_refused_and_unchanged(path, small(middle, layer=layer), message)


def test_a_refused_model_trains_once_it_is_frozen():
    case = small(lambda m, h, b: m.layer(h), layer=nn.BatchNorm1d(STEPS))
    assert_refused_and_unchanged("trace", case, "running_mean")
    case.model.layer.eval()
    assert assert_equals_the_loop(case).method == "trace"


MEMORIES, remembers = collector()


@remembers
def hidden_state(m, h, b):
    m.kept = h.detach() if m.kept is None else (h + m.kept).detach()
    return h + m.kept


@remembers
def hidden_state_reset_for_a_new_size(m, h, b):
    if m.kept is None or len(m.kept) != len(h):
        m.kept = torch.zeros_like(h)
    h = h + m.kept
    m.kept = h.detach()
    return h


@remembers
def running_tensor(m, h, b):
    m.kept = mean_of(h) + (0 if m.kept is None else m.kept)
    return h - m.kept / 2


@remembers
def running_number(m, h, b):
    m.kept = 0.9 * (m.kept or 1.0) + 0.1 * h.std().item()
    return h / m.kept


@remembers
def largest_number_so_far(m, h, b):
    m.kept = max(m.kept or 0.0, h.max().item())
    return h / m.kept


@pytest.mark.parametrize("path", ["trace", "loop"])
@pytest.mark.parametrize("name", MEMORIES)
def test_memory_of_an_earlier_batch_is_refused(name, path):
    case = small(MEMORIES[name], kept=None)
    assert_refused_and_unchanged(path, case, r"the model \(Small\) keeps `kept`")
    assert case.model.kept is None


def test_memory_is_refused_in_batches_of_one_too():
    case = first_rows(small(hidden_state, kept=None), 1)
    with pytest.raises(PrivacyError, match="keeps `kept`"):
        backward_clipped(*case)


def checked(h):
    assert h.isfinite().all()
    return h


@pytest.mark.parametrize("examples", [1, 4])
@pytest.mark.parametrize("before", [lambda h: h, checked], ids=["unread", "after_a_read"])
@pytest.mark.parametrize("normed", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_takes_one_step_a_call(normed, before, examples):
    case = first_rows(small(lambda m, h, b: m.inner(before(h))), examples)
    normed(case.model.inner)
    plain = copy.deepcopy(case.model)
    plain(case.batch)
    assert_equals_the_loop(case)
    assert_close(case.model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("before", [lambda h: h, checked], ids=["unread", "after_a_read"])
def test_a_cache_and_a_counter_stay_in_step_with_their_buffers(before):
    def middle(m, h, b):
        h = before(h)
        if m.length < h.shape[1]:
            m.length, m.table = h.shape[1], torch.arange(h.shape[1])[:, None].cos()
        m.calls += 1
        return h * m.table / m.calls

    case = small(middle, table=torch.zeros(1, 1), length=1, calls=0)
    assert_equals_the_loop(case)
    assert_equals_the_loop(case)
    assert (case.model.calls, case.model.length, len(case.model.table)) == (2, STEPS, STEPS)


def test_a_tensor_kept_only_for_inspection_is_not_refused():
    def middle(m, h, b):
        m.latest = h.detach()
        return h

    case = small(middle)
    for _ in range(2):
        assert assert_equals_the_loop(case).method == "trace"
        assert_close(case.model.latest, case.model.first(case.batch["x"]))
        case.losses_of(case.model, case.batch).sum().backward()


def test_a_number_kept_only_for_logging_is_put_back_with_a_warning():
    def middle(m, h, b):
        m.latest = h.mean().item()
        return h

    case = small(middle, latest=0.0)
    with pytest.warns(UserWarning, match="`latest`.*metric"):
        assert_equals_the_loop(case)
    assert case.model.latest == 0


def test_scratch_memory_that_is_written_before_it_is_read_is_not_stale():
    def middle(m, h, b):
        return h + m.scratch[: len(h)].copy_(b["x"])

    case = small(middle)
    case.model.scratch = torch.zeros(8, STEPS, WIDTH)
    assert assert_equals_the_loop(case).method == "trace"
    assert assert_equals_the_loop(first_rows(case, 2)).method == "trace"


def test_scratch_memory_that_an_earlier_batch_wrote_is_stale():
    def middle(m, h, b):
        m.scratch[: len(h)] = b["x"]
        return h + m.scratch[3]

    case = small(middle)
    case.model.scratch = torch.zeros(8, STEPS, WIDTH)
    assert_refused_and_unchanged("trace", case, "keeps `scratch`")


def test_the_caller_may_reuse_a_batch_and_a_result():
    case = small()
    first = backward_clipped(*case)
    batch = case.batch | {"weight": first.losses / first.norms}
    weighted = case._replace(losses_of=lambda m, b: case[1](m, b) * b["weight"], batch=batch)
    assert assert_equals_the_loop(weighted).method == "trace"
