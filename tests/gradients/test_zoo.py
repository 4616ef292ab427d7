"""Unmodified models take the traced path, and it gives what the reference gives."""

import pytest
from torch.testing import assert_close

from tests.gradients.forbidding import without_fused_layers
from tests.gradients.zoo import (
    ZOO,
    build,
    clipped_sum,
    example_gradients,
    flat_grad,
    relative_error,
)
from truetune import backward_clipped

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:fan_in_fan_out")


@pytest.mark.parametrize("way", ["kept", "checkpointed", "by operators"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ZOO)
def test_traced_clipped_sum_equals_the_reference(name, lora, way, monkeypatch):
    if way == "by operators":  # as PrivacyEngine traces linear layers
        without_fused_layers(monkeypatch)
    case = build(name, lora, way == "checkpointed")
    gradients = example_gradients(*case)
    max_norm = float(gradients.norm(dim=1).median())  # so that some are clipped and some are not

    result = backward_clipped(*case, max_norm)

    assert (result.method, result.reason) == ("trace", None)
    assert relative_error(flat_grad(case.model), clipped_sum(gradients, max_norm)) < 1e-5
    assert_close(result.norms, gradients.norm(dim=1), rtol=1e-5, atol=0)
