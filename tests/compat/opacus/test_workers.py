"""Records that a loader's workers fetch."""

import resource
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch import Tensor

from tests.compat.opacus.loops import Job, vectors
from truetune.compat.opacus.data_loader import ByValue

OPEN_FILES = Path("/dev/fd")


@pytest.fixture
def few_file_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(int(path.name) for path in OPEN_FILES.iterdir())
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 100, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("batch_size", [400, 10], ids=["large batch", "large data set"])
@pytest.mark.usefixtures("few_file_descriptors")
def test_workers_fetch_more_records_than_there_are_file_descriptors(batch_size):
    job = Job(records=vectors(count=400))
    loader = job.loader(batch_size=batch_size, num_workers=1, timeout=30)
    with torch.no_grad():
        found = [inputs for inputs, _ in job.made_private(data_loader=loader)[2]]
    assert torch.cat(found).equal(torch.stack([inputs for inputs, _ in job.records]))


class Marked(Tensor):
    pass


TABLE = torch.arange(60_000.0).view(-1, 6)
KINDS = {
    "row": TABLE[3],
    "transposed": TABLE[:2].T,
    "expanded": TABLE[0].expand(2, 6),
    "scalar": torch.tensor(3),
    "empty": TABLE[:0],
    "bool": TABLE[0] > 2,
    "bf16": TABLE.bfloat16()[1],
    "with a gradient": TABLE[1].requires_grad_(),
    "subclass": TABLE[1].as_subclass(Marked),
    "sparse": TABLE[:2].to_sparse(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_arrives_as_it_was_and_without_the_rest_of_its_storage(kind):
    sent = KINDS[kind]
    message = ForkingPickler.dumps(ByValue([{"input": sent}]))
    found = ForkingPickler.loads(message)[0]["input"]
    assert len(message) < 2_000
    assert (type(found), found.requires_grad) == (type(sent), sent.requires_grad)
    torch.testing.assert_close(found, sent, rtol=0, atol=0)
