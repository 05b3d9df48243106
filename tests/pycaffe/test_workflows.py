"""The same scripts give the same numbers here as they gave under Caffe 1.0."""

from pathlib import Path

import numpy as np
import pytest
from workflows import WORKFLOWS


@pytest.mark.parametrize("job", WORKFLOWS, ids=lambda job: job.__name__)
def test_workflow_matches_caffe(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {f"{job.__name__}/{key}": value for key, value in job().items()}
    with np.load(Path(__file__).with_name("workflows.npz")) as recorded:
        assert set(found) == {key for key in recorded if key.startswith(f"{job.__name__}/")}
        for key, value in found.items():
            assert np.shape(value) == recorded[key].shape, key
            assert np.linalg.norm(value - recorded[key]) <= 1e-4 * np.linalg.norm(recorded[key]), key
