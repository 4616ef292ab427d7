import pytest

from truetune.privacy import private_step
from truetune.privacy.mechanism import Mechanism


@pytest.fixture
def draws(monkeypatch):
    """Each step's records, in a run that is charged for its noise but gets none."""
    drawn, sample = [], Mechanism.sample

    def noting(*args):
        drawn.append(sample(*args))
        return drawn[-1]

    monkeypatch.setattr(Mechanism, "sample", noting)
    monkeypatch.setattr(private_step, "add_noise", lambda *args, **kwargs: None)
    return drawn
