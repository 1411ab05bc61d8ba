import pytest

from ghostprefix.experiment.analysis import paired, t_quantile


@pytest.mark.parametrize(("confidence", "freedom", "t"), [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.99, 9, 3.250)])
def test_t_quantile_matches_the_tables(confidence, freedom, t):
    assert t_quantile(confidence, freedom) == pytest.approx(t, abs=1e-3)


def test_pairing_finds_a_small_steady_difference_among_large_ones_between_seeds():
    row = paired([10, 20, 30], [9.1, 19, 28.9], 0.95)
    assert row["verdict"] == "lower with the ghost"
    assert row["interval"] == pytest.approx([-1.2484, -0.7516], abs=1e-4)


def test_noise_is_no_effect():
    assert paired([10, 20, 30], [11, 19, 32], 0.95)["verdict"] == "no detectable effect"
