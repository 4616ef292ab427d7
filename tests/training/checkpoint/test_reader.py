"""Resuming runs no code from the folder, and says which file is damaged."""

import io
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from truetune.cli import main
from truetune.errors import InputError
from truetune.training.checkpoint.checkpointer import Buffers, TrainedWeights, load_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Touches:
    """Unpickling this creates an empty file."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "checkpoint-1"
    tensors = {f"model/{name}": torch.ones(2) for name in ("weight", "bias")}
    buffers = nn.BatchNorm1d(2).named_buffers()
    dcp.save(tensors | {f"buffer/{name}": each for name, each in buffers}, checkpoint_id=folder)
    return folder


def load(checkpoint):
    model = nn.BatchNorm1d(2)
    load_checkpoint(checkpoint, {"model": TrainedWeights(model), "buffer": Buffers(model)})
    return model


def replace_payload(checkpoint, key, payload, as_bytes):
    metadata = dcp.FileSystemReader(checkpoint).read_metadata()
    part = next(part for index, part in metadata.storage_data.items() if index.fqn == key)
    torch.save(payload, content := io.BytesIO())
    part.relative_path, part.offset = "other.distcp", 0
    part.length = (checkpoint / "other.distcp").write_bytes(content.getvalue())
    if as_bytes:
        metadata.state_dict_metadata[key] = BytesStorageMetadata()
        metadata.storage_data[MetadataIndex(key)] = part
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_whole_checkpoint_loads(checkpoint):
    assert load(checkpoint).bias.tolist() == [1, 1]


def test_resuming_does_not_run_the_metadata(flags_for, tmp_path, marker, capsys):
    flags = flags_for("gpt2", "--max_steps 2 --save_steps 1")
    assert main(["train", *flags]) == 0
    folder = shutil.copytree(next(tmp_path.rglob("checkpoint-1")), tmp_path / "given/checkpoint-1")
    (folder / ".metadata").write_bytes(pickle.dumps(Touches(marker)))
    resuming = ["--resume_from_checkpoint", str(folder), "--output_dir", str(tmp_path / "next")]
    assert main(["train", *flags, *resuming]) == 2
    assert not marker.exists()
    assert "io.open, which no checkpoint of ours holds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("as_bytes", "cause"), [(True, "BytesStorageMetadata"), (False, "holds more than tensors")]
)
def test_a_payload_is_not_run(checkpoint, marker, as_bytes, cause):
    replace_payload(checkpoint, "buffer/running_mean", Touches(marker), as_bytes)
    with pytest.raises(InputError, match=cause):
        load(checkpoint)
    assert not marker.exists()


def test_a_ranks_own_metadata_is_not_run(checkpoint, marker):
    """torch turns to that file when it cannot read the usual one."""
    (checkpoint / ".metadata").unlink()
    (checkpoint / "__0.metadata").write_bytes(pickle.dumps(Touches(marker)))
    with pytest.raises(InputError, match=r"\.metadata is missing"):
        load(checkpoint)
    assert not marker.exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("__0_0.distcp", cut, "is cut short, at 100 of"),
        ("__0_0.distcp", Path.unlink, "is missing"),
        (".metadata", cut, "is cut short"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause(checkpoint, name, damage, cause):
    damage(checkpoint / name)
    with pytest.raises(InputError, match=f"checkpoint-1 cannot be read: {name} {cause}"):
        load(checkpoint)
