"""The number of ranks, the layout, checkpointing and accumulation never change the weights."""

import pytest

from tests.distributed.matrix import TOLERANCE, error_of, every_pair


@pytest.mark.parametrize("case", every_pair(), ids="-".join)
def test_three_steps_give_the_weights_of_one_plain_process(workshop, case):
    assert error_of(workshop, case) <= TOLERANCE
