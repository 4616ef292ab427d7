"""A placeholder's shortcut gives what each example's share gives alone."""

import pytest
import torch

from truetune.gradients.factored.forms import materialize
from truetune.gradients.tracing import deferred
from truetune.gradients.tracing.op_call import Call

aten = torch.ops.aten
EXAMPLES = 3
IDS = torch.tensor([[1, 4, 1], [0, 2, 4]])
MASK = torch.tensor([[[True], [False], [True]]])


def table(height, padding=-1, by_frequency=False, ids=IDS):
    op = aten.embedding_dense_backward.default
    return (2, 3, 4), op, lambda each: (each, ids, height, padding, by_frequency)


TAKEN = {
    "small table": table(5),
    "large table": table(50),
    "table with padding": table(50, padding=4),
    "table with int32 ids": table(50, ids=IDS.int()),
    "mask": ((2, 3, 4), aten.where.self, lambda each: (MASK, each, torch.tensor(0.0))),
    "mask with a constant": ((2, 3, 4), aten.where.self, lambda d: (MASK, d, torch.tensor(2.0))),
    "squeeze": ((2, 1, 4), aten.squeeze.dim, lambda each: (each, 1)),
    "view": ((2, 3, 4), aten.view.default, lambda each: (each, [6, 4])),
    "view with an inferred size": ((2, 3, 4), aten.view.default, lambda each: (each, [-1, 4])),
    "matrix transposed": ((2, 3), aten.t.default, lambda each: (each,)),
    "vector transposed": ((3,), aten.t.default, lambda each: (each,)),
}
DECLINED = {
    "table scaled by frequency": table(5, by_frequency=True),
    "larger mask": ((2, 1, 4), aten.where.self, lambda each: (MASK, each, torch.tensor(0.0))),
    "mask with more axes": ((3, 1), aten.where.self, lambda each: (MASK, each, torch.tensor(0.0))),
    "other side of a mask": ((2, 3, 4), aten.where.self, lambda d: (MASK, torch.tensor(0.0), d)),
    "nothing to squeeze": ((2, 3), aten.squeeze.dim, lambda each: (each, 1)),
}


@pytest.mark.parametrize("name", TAKEN | DECLINED)
def test_each_share_is_what_the_operator_makes_of_it_alone(name, monkeypatch):
    shape, op, arguments = (TAKEN | DECLINED)[name]
    if name in TAKEN:
        monkeypatch.delattr(deferred, "_share_by_share")
    shares = torch.randn(EXAMPLES, *shape)
    result = deferred.apply(Call(op, arguments(deferred.from_gradients(shares)), {}), EXAMPLES)
    expected = torch.stack([op(*arguments(share)) for share in shares])
    assert result.shape == expected.shape[1:]
    torch.testing.assert_close(materialize(result.forms), expected)


def test_a_view_of_another_size_is_refused():
    source = deferred.from_gradients(torch.randn(EXAMPLES, 2, 3))
    with pytest.raises(RuntimeError, match="invalid"):
        deferred.apply(Call(aten.view.default, (source, [5]), {}), EXAMPLES)


def test_ids_that_change_later_leave_the_gradient_alone():
    ids = IDS.clone()
    shape, op, arguments = table(50, ids=ids)
    source = deferred.from_gradients(torch.randn(EXAMPLES, *shape))
    result = deferred.apply(Call(op, arguments(source), {}), EXAMPLES)
    before = materialize(result.forms)
    ids.zero_()
    assert torch.equal(materialize(result.forms), before)
