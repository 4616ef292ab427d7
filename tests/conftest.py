"""Tiny models and records, built on first use. No test reaches the network."""

import gc
import os
import tempfile

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
_CACHES = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = os.environ["XDG_CACHE_HOME"] = _CACHES.name
gc.set_threshold(50_000)  # a full collection walks every object of torch and transformers


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _leaves_torch_as_it_was():
    """A mode or a global hook that stayed behind would turn replay off for every later test."""
    yield
    from truetune.backend import torch_private

    assert not torch_private.is_watched()


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    from tests.models.tiny import Workshop

    return Workshop(tmp_path_factory.mktemp("workshop"))


@pytest.fixture
def flags_for(workshop, tmp_path):
    """Flags that train the named tiny model into `tmp_path / "out"`."""

    def flags(name, extra=""):
        return [
            *("--model_name_or_path", str(workshop.model(name))),
            *("--data_path", str(workshop.data_for(name))),
            *("--output_dir", str(tmp_path / "out")),
            "--use_cpu",
            *extra.split(),
        ]

    return flags


@pytest.fixture
def prepared(flags_for):
    """A run of the named tiny model, ready to start."""
    from truetune.cli.train import PARSER
    from truetune.settings.train import TrainSettings
    from truetune.training.setup.from_flags import prepare

    def run(name, extra=""):
        return prepare(TrainSettings.of(PARSER.parse(flags_for(name, extra))), print)

    return run
