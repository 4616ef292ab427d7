"""These tests need a GPU. With TRUETUNE_TEST_DEVICE=cpu they run on the CPU, to test the tests."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    asked = os.environ.get("TRUETUNE_TEST_DEVICE")
    if asked != "cpu" and not torch.cuda.is_available():
        stop = pytest.skip if asked is None else pytest.fail
        stop("torch finds no GPU")
    return torch.device(asked or "cuda")


@pytest.fixture(autouse=True)
def _a_precise_plain_loop(request, monkeypatch):
    """cuDNN rounds to TF32 unless told not to, which would blur the reference."""
    if "torch_defaults" not in request.fixturenames:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def torch_defaults():
    """Ask for this to run with TF32 as a user has it."""
