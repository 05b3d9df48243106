"""Every case recorded from Caffe."""

from pathlib import Path

import pytest
from conformance import replay

import minicaffe

CASES = dict(replay.find_cases([Path(__file__).parent], ""))


def test_no_case_has_gone_missing():
    assert len(CASES) == 271


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    assert replay.replay(minicaffe, CASES[name])[1] == {}
