"""A program that follows a release's user docs keeps working: public.txt may only grow."""

from pathlib import Path

from tests.promises.surface import surface

PINNED = set(Path(__file__).with_name("public.txt").read_text().splitlines())


def test_nothing_public_was_removed_or_changed():
    assert PINNED - set(surface()) == set()


def test_everything_public_is_pinned():
    assert set(surface()) - PINNED == set(), "See tests/promises/surface.py."
