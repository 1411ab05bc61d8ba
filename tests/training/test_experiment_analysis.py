import pytest

from ghostprefix.training.experiment.analysis import METRICS, compare, paired
from ghostprefix.training.experiment.report import rows

pytest.importorskip("scipy")


@pytest.mark.parametrize(("at_step_0", "verdict"), [(0.0, "with the ghost"), (-0.9, "already before training")])
def test_a_gap_that_was_there_before_training_is_not_credited_to_it(at_step_0, verdict):
    def run(arm, *attention):
        fixed = dict.fromkeys([*METRICS, "perplexity_w8a8", "perplexity_w4"], 1.0)
        return {"arm": arm, "measurements": [fixed | {"first_token_attention": value} for value in attention]}

    runs = [run("stock", 5, 5)] * 3 + [run("ghost", 5 + at_step_0, last) for last in (3.99, 4, 4.01)]
    assert compare(runs)["verdict"] == f"attention on the first token is lower {verdict}"


def test_pairing_finds_a_small_steady_difference_among_large_ones_between_seeds():
    row = paired([10, 20, 30], [9.1, 19, 28.9], 0.95)
    assert row["verdict"] == "lower with the ghost"
    assert row["interval"] == pytest.approx([-1.2484, -0.7516], abs=1e-4)


def test_noise_is_no_effect():
    row = paired([10, 20, 30], [11, 19, 32], 0.95)
    assert row["verdict"] == "no detectable effect"
    assert (row["detectable"], row["seeds_to_halve"]) == (pytest.approx(4.303 * 1.5275 / 3**0.5, 1e-3), 5)


@pytest.mark.parametrize("stock", [[0.4, 0.7], [0.05, 0.7, 0.9]])
def test_seeds_that_could_have_shown_nothing_are_too_few(stock):
    row = paired(stock, [0.0] * len(stock), 0.99, is_share=True)
    results = {"settings": {"n": 1}, "also": [], "comparison": {"first_token_attention": row}}
    assert rows(results)[1][-2:] == ["n/a", "too few seeds to tell"]


def test_a_shares_interval_stays_possible():
    assert paired([0.8, 0.9, 1.0], [0.0] * 3, 0.95, is_share=True)["interval"] == pytest.approx([-1, -0.6516], abs=1e-4)
