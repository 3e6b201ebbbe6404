import pytest

from convlab.bayes import run_length
from convlab.bayes.variance_transform import VarianceTransform
from experiments import sbc

REPLICATES = 25


@pytest.fixture(autouse=True)
def use_eight_chains(monkeypatch):
    """Halve the iterations. The retained draws of one chain are still `sbc.THINNING` apart."""
    monkeypatch.setattr(run_length, "MIN_CHAINS", 8)


@pytest.mark.parametrize("name", sbc.CASES)
def test_ranks_are_uniform(name):
    assert sbc.is_uniform(sbc.compute_ranks(name, REPLICATES, seed=1))


def test_calibration_fails_without_jacobian(monkeypatch):
    original = VarianceTransform.compute_log_prior
    monkeypatch.setattr(
        VarianceTransform, "compute_log_prior", lambda self, x: original(self, x) - x[:, 0]
    )
    assert not sbc.is_uniform(sbc.compute_ranks("poisson", REPLICATES, seed=1))
