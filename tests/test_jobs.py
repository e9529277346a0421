"""A team finds out whether sharing its work pays."""

import pytest

from jaxboost.native import jobs
from jaxboost.native.structs import Struct


class Nothing(Struct):
    unused: int


@pytest.mark.parametrize(("alone", "shared"), [(1e-3, 3e-3), (3e-3, 1e-3), (0.01, 0.02)])
@pytest.mark.parametrize("units", [1, 30])
def test_short_work_goes_the_faster_way(monkeypatch, alone, shared, units):
    team, clock, spent = jobs.Team(2, 10**9), [0.0], {alone: 0, shared: 0}

    def take(seconds):
        clock[0] += seconds * size
        spent[seconds] += size

    monkeypatch.setattr(jobs.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(jobs, "_enter", lambda *_: take(alone))
    monkeypatch.setattr(jobs, "spread", lambda *_: take(shared))
    while sum(spent.values()) < 1000:
        size = min(units, team.most_units())
        team.run(0, Nothing(), size)
    expected = shared if shared > jobs.SHORT_SECONDS else min(alone, shared)
    assert spent[expected] > 950
