"""`make gpu-check`, with tiny models on the CPU."""

import sys

from benchmarks import gpu_check


def test_a_failing_row_does_not_stop_the_others(monkeypatch, capsys):
    rows = ["No such row", "GPT-2 in bf16, against the reference"]
    monkeypatch.setitem(gpu_check.ROWS, rows[0], None)  # Its own process will not know it.
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--device", "cpu", "--rows", *rows])
    assert gpu_check.main() == 1
    table = capsys.readouterr().out
    assert f"| {rows[0]} | FAILED |" in table
    assert f"| {rows[1]} | ok |" in table
