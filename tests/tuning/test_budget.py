import pytest

from kernelpick.tuning.sweep.options import read_seconds
from kernelpick.tuning.sweep.scheduler import Clock
from kernelpick.variants.errors import InputError


def test_a_budget_is_a_time_with_a_unit():
    good = {
        "90s": 90,
        "5m": 300,
        " 5 MIN ": 300,
        "1.5h": 5400,
        ".5h": 1800,
        "1h30m": 5400,
        "All": float("inf"),
    }
    assert {text: read_seconds(text) for text in good} == good
    for text in ("5", "1,5h", "0s", "-5m", "10%", "", "nan", "5 parsecs", "1.2.3s", "9" * 30 + "h"):
        with pytest.raises(InputError, match="is not a time"):
            read_seconds(text)


def test_the_cost_of_a_binary_follows_what_compiling_took():
    cached, slow = Clock(60, 0, compilers=10), Clock(60, 0, compilers=10)
    assert cached.binary_cost == pytest.approx(0.1)
    cached.note_compiling(0.1, 800)
    slow.note_compiling(400, 800)
    assert cached.binary_cost < 0.01
    assert 0.45 < slow.binary_cost < 0.5
