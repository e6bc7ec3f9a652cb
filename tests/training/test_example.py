"""examples/train_moe.py: jitkern's losses follow torch's."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/train_moe.py"


@pytest.mark.parametrize(
    "arguments",
    [
        "--device cpu --steps 60 --tokens 128 --words 32 --hidden 64 --experts 4",
        pytest.param("--device cuda", marks=pytest.mark.gpu),
    ],
    ids=["reference", "kernels"],
)
def test_losses_track(monkeypatch, capsys, arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *arguments.split()])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    _, *lines = capsys.readouterr().out.splitlines()
    _, plain, bf16, fp8 = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert len(plain) == 6 and plain[-1] < 0.85 * plain[0]
    assert bf16 == pytest.approx(plain, rel=0.01) and fp8 == pytest.approx(plain, rel=0.02)
    assert fp8 != bf16
