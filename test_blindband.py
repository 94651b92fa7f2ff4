"""The claims and the gradients, as tests."""

import sys

import numpy as np
import pytest

import closure
import reachable
from closure import scan, ssm
from reachable import (
    D,
    attention,
    formula,
    influence,
    intervals,
    jacobian,
    rms_norm,
    softmax,
    streaming_mask,
)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def streaming(n, depth, w=8, sinks=4):
    return [attention(streaming_mask(n, w, sinks))] * depth


def outputs(stack, x, weights):
    for layer, own in zip(stack, weights, strict=True):
        x, _ = layer(x, own)
    return x


PIECES = {
    "rms_norm": rms_norm,
    "softmax": lambda s: softmax(s, streaming_mask(D, 3, 1)),
    "attention": lambda x: attention(streaming_mask(D, 3, 1))(x, noise(3, D, D) / 4),
    "ssm": lambda x: ssm(0.9)(x, noise(3, D, D) / 4),
}


@pytest.mark.parametrize("name", PIECES)
def test_each_backward_equals_a_complex_step(name):
    # f(x + ih·dx) = f(x) + ih·J dx, to rounding. And dy·(J dx) = (Jᵀ dy)·dx.
    f, (x, dx, dy) = PIECES[name], noise(3, D, D, seed=1)
    along = f(x + 1e-30j * dx)[0].imag / 1e-30
    assert (f(x)[1](dy) * dx).sum() == pytest.approx((dy * along).sum(), rel=1e-12)


@pytest.mark.parametrize("i", [2, -1])
def test_the_jacobian_of_any_output_equals_a_complex_step(i):
    stack = [*streaming(6, 1, w=2, sinks=1), ssm(0.5, 3.0)]
    x, dx, weights = noise(6, D), noise(6, D, seed=1), noise(2, 3, D, D) / 4
    along = outputs(stack, x + 1e-30j * dx, weights)[i].imag / 1e-30
    assert np.tensordot(jacobian(stack, x, weights, i), dx) == pytest.approx(along, rel=1e-11)


def test_a_case_by_hand():  # 9 reads 7, which reads 5
    assert intervals(influence(streaming(10, 2, w=3, sinks=1), 10) != 0.0) == "[0, 0] [5, 9]"


@pytest.mark.parametrize(("depth", "edge"), [(2, 241), (4, 227), (8, 199), (12, 171)])
def test_the_band_is_exactly_zero_and_its_edge_moves_by_w_minus_one_a_layer(depth, edge):
    values = influence(streaming(256, depth), 256)
    assert (values[4:edge] == 0.0).all() and (values[:4] > 0).all() and (values[edge:] > 0).all()


@pytest.mark.parametrize("seed", range(30))
def test_the_formula_is_the_measured_support_at_any_size(seed):
    n, w, sinks, depth = np.random.default_rng(seed).integers([1, 1, 0, 1], [60, 10, 6, 6])
    measured = influence(streaming(n, depth, w, sinks), n, seed) != 0.0
    assert (measured == formula(n, w, sinks, depth)).all()


def test_a_longer_context_reopens_a_band_that_depth_had_closed():
    assert [(influence(streaming(n, 8), n) == 0.0).sum() for n in (61, 62, 100)] == [0, 1, 39]


def test_replacing_the_band_changes_neither_the_last_output_nor_the_sinks():
    stack, x, weights = streaming(64, 2), noise(64, D), noise(2, 3, D, D) / 4
    other = np.concatenate([x[:4], 100 * noise(45, D, seed=1), x[49:]])
    same = (outputs(stack, other, weights) == outputs(stack, x, weights)).all(axis=1)
    assert intervals(same) == "[0, 3] [63, 63]"


def test_the_sinks_are_the_peak_among_earlier_positions_in_most_seeds():
    assert sum(influence(streaming(64, 8), 64, seed)[:-1].argmax() < 4 for seed in range(24)) >= 18


@pytest.mark.parametrize("layer", [attention(np.tri(64, dtype=bool)), ssm(0.9)])
@pytest.mark.parametrize("place", range(4))
def test_one_global_or_ssm_layer_closes_the_band_wherever_it_stands(layer, place):
    assert influence([*streaming(64, place), layer, *streaming(64, 3 - place)], 64).all()


def test_the_scan_weighs_an_input_by_a_to_the_distance():
    assert scan(np.eye(4), 0.5)[-1].tolist() == [0.125, 0.25, 0.5, 1.0]
    assert scan(np.eye(4), 0.5, 8.0)[-1].tolist() == [1.0, 2.0, 4.0, 8.0]


def printed(script, capsys):
    assert script.main([]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_reachable_prints_what_it_measured(capsys):
    lines, values = printed(reachable, capsys), influence(streaming(256, 4), 256)
    share = values[:4].sum() / values.sum()
    assert f"4 [0, 3] [227, 255] [0, 3] [227, 255] 0.00e+00 {share:.0%}" in lines
    assert f"4 #{'.' * 55}/{'#' * 7}" in lines  # four inputs to a mark


def test_closure_prints_what_it_measured(capsys):
    lines = printed(closure, capsys)
    tops = {"global attention": streaming(256, 1, w=256), "linear SSM, a = 0.9": [ssm(0.9)]}
    for name, top in {"none": [], **tops}.items():
        band = influence(streaming(256, 8) + top, 256)[4:199]
        assert f"{name} {band.min():.2e} {band.max():.2e}" in lines
    assert "[4, 198]" in lines[1] and lines[-3] == "distance i - j 57 154 251"
    assert all(x.endswith(f"{0.9**57:.2e} {0.9**154:.2e} {0.9**251:.2e}") for x in lines[-2:])


@pytest.mark.parametrize("script", [reachable, closure])
def test_a_script_shows_the_leak_and_fails_if_the_sinks_can_read_ahead(script, monkeypatch, capsys):
    leaky = streaming_mask(256, 8, 4) | (np.arange(256) < 4)[:, None]
    monkeypatch.setattr(reachable, "streaming_mask", lambda *_: leaky)
    status, (out, err) = script.main([]), capsys.readouterr()
    assert status == 1 and "[4, 198]" in err
    assert f"{influence([attention(leaky)] * 8, 256)[4:199].max():.2e}" in out
    assert script is closure or "[0, 3] [199, 255]   [0, 255]" in out


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", *sys.argv[1:]]))
