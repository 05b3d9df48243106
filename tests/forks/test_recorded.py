"""Every case recorded from the forks' own code."""

from pathlib import Path

import pytest
from conformance import replay

import minicaffe

CASES = dict(replay.find_cases([Path(__file__).parent], ""))


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    assert replay.replay(minicaffe, CASES[name])[1] == {}
