import numpy as np
import pytest

from convlab.interop.digits import compute_half_widths


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        (["24.70", "5.9", "1.2e-3"], [0.005, 0.05, 0.00005]),
        (["0", "0.00", "0.000e+00"], [0, 0.005, 0]),
        ([0.97, 0.02, 0.23], [0.005, 0.005, 0.005]),
        ([24.74, 5.922], [0.005, 0.0005]),
        ([24.7, 5.922], [0.005, 0.0005]),
        ([1, 0, 1], [0.05, 0, 0.05]),
        ([np.float32(0.97)], [0.005]),
        ([0.9667417739793641, 1.0], [0, 0]),
    ],
)
def test_half_width_is_half_unit_of_last_digit(numbers, expected):
    np.testing.assert_allclose(compute_half_widths(numbers, exact_zero=True), expected)


def test_correlations_have_at_least_two_decimals():
    for value in (0.0, 0.07, 0.5, -1):
        assert compute_half_widths([value], exact_zero=False, decimals=2) == pytest.approx([0.005])
