"""Run the demo and each study in losses/, in small form. Each returns its error and its baseline's."""

import runpy
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).resolve().parents[1] / "losses").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_study_is_short_and_beats_its_baseline(script):
    assert len(script.read_text("utf-8").splitlines()) < 60
    ours, baseline = runpy.run_path(str(script))["main"](small=True)
    assert ours < baseline
