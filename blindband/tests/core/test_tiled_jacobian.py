import tracemalloc

import numpy as np
import pytest

import blindband as bb
import closure
import reachable
from blindband.core import cost, tiled_jacobian
from blindband.core.limits import check_memory
from blindband.core.measure import distance_99, measure, verdict
from blindband.tests import oracle


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small cases cross the borders of tiles and of blocks."""
    monkeypatch.setattr(tiled_jacobian, "TILE", 5)
    monkeypatch.setattr(tiled_jacobian, "BLOCK", 7)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("rope", [None, 2.0])
def test_the_backward_pass_equals_a_complex_step_through_a_dense_forward_pass(rope):
    rng = np.random.default_rng(1)
    for seed in range(60):
        n = int(rng.integers(1, 40))
        stack, i = oracle.random_stack(rng, n), int(rng.integers(n))
        x, weights = tiled_jacobian.draw(len(stack), n, seed)
        step = rng.standard_normal(x.shape)
        expected = oracle.dense_forward(stack, x + 1e-30j * step, weights, rope)[i].imag / 1e-30
        rows, g = tiled_jacobian.jacobian(stack, x, weights, i, rope)
        np.testing.assert_allclose(np.einsum("rcd,rd->c", g, step[rows]), expected, atol=1e-11)


def test_influence_is_the_frobenius_norm_of_each_block():
    stack, n = [bb.Window(2, sinks=1), bb.Conv(2)], 6
    x, weights = tiled_jacobian.draw(2, n, seed=3)
    steps = 1e-30j * np.eye(x.size).reshape(-1, *x.shape)
    columns = [oracle.dense_forward(stack, x + step, weights)[-1].imag / 1e-30 for step in steps]
    expected = np.linalg.norm(np.reshape(columns, (n, -1)), axis=1)
    np.testing.assert_allclose(bb.influence(stack, n, seed=3), expected, rtol=1e-12)


def test_the_jacobian_has_the_support_of_boolean_products_on_random_stacks():
    rng = np.random.default_rng(2)
    for seed in range(80):
        n = int(rng.integers(1, 200))
        stack, i = oracle.random_stack(rng, n), int(rng.integers(n))
        found = bb.influence(stack, n, i, seed=seed) != 0.0
        assert (found == oracle.paths(stack, n)[i]).all(), (stack, n, i)


def test_the_jacobian_never_asks_the_exact_route(monkeypatch):
    for kind in (bb.Window, bb.Full, bb.Chunk, bb.SSM, bb.Conv):
        monkeypatch.delattr(kind, "reads")
    assert bb.influence(bb.parse("window(2), full, chunk(2), ssm, conv(2)"), 8).all()


@pytest.mark.parametrize("layer", [bb.Full(), bb.SSM(), bb.Window(8, sinks=4)])
def test_memory_is_linear_in_the_context(layer):
    def peak(n):
        tracemalloc.start()
        bb.influence([layer], n)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(2048) < 4.5 * peak(512)


def test_an_edge_too_faint_to_square_is_still_found():
    influence = bb.influence([bb.Window(8, sinks=4)] * 96, 700)
    assert oracle.intervals(influence) == [(0, 3), (27, 699)]
    assert influence[27] ** 2 == 0.0


def test_the_tiled_jacobian_equals_the_lessons_dense_one():
    rng, seen = np.random.default_rng(3), set()
    for seed in range(40):
        n = int(
            rng.integers(
                tiled_jacobian.TILE + 1,
                3 * tiled_jacobian.TILE if seed % 8 else 2 * tiled_jacobian.BLOCK,
            )
        )
        stack = oracle.random_stack(rng, n, [kind for kind in oracle.KINDS if kind != "conv"])
        seen |= set(map(type, stack))
        dense = [
            closure.ssm(x.a) if isinstance(x, bb.SSM) else reachable.attention(oracle.mask(x, n))
            for x in stack
        ]
        expected = reachable.influence(dense, n, seed)
        np.testing.assert_allclose(bb.influence(stack, n, seed=seed), expected, rtol=1e-12)
    assert seen == {bb.Window, bb.Full, bb.Chunk, bb.SSM, bb.Mask}


def test_keys_covers_all_that_allows_permits_and_allows_is_the_definition():
    rng, n = np.random.default_rng(4), 150
    kinds = [kind for kind in oracle.KINDS if kind not in ("conv", "ssm")]
    for _ in range(200):
        (layer,) = oracle.random_stack(rng, n, kinds, deepest=1)
        allowed = layer.allows(np.arange(n)[:, None], np.arange(n))
        scattered = np.unique(rng.integers(n, size=rng.integers(1, 20)))
        for rows in (np.array([0]), scattered, np.arange(n)[scattered[0] :][: tiled_jacobian.TILE]):
            assert set(np.flatnonzero(allowed[rows].any(axis=0))) <= set(layer.keys(rows, n))
        assert (allowed == oracle.mask(layer, n)).all()


def levels(stack, n):
    found = tiled_jacobian.gradients(stack, *tiled_jacobian.draw(len(stack), n, 0), n - 1)
    return [tiled_jacobian.frobenius(n, *level) for level in found]


@pytest.mark.parametrize(
    "text",
    ["ssm(0.1)", "ssm(0.6)*20", "ssm(1e-200)", "ssm(0.1), window(8, sinks=4)", "window(2)*400"],
)
def test_what_fades_out_of_float64_is_underflow_and_no_false_floor(text):
    stack, n = bb.parse(text), 400 if "400" in text else 1700
    found = verdict(levels(stack, n), stack, n, n - 1)
    assert len(found.underflow) == 1 and not len(found.disputed)
    assert found.values[10] == 0.0


def test_steep_recurrences_among_other_layers_never_make_a_disagreement():
    rng, faint = np.random.default_rng(5), 0
    for _ in range(100):
        stack = oracle.random_stack(rng, 150)
        stack.insert(rng.integers(len(stack) + 1), bb.SSM(10 ** -rng.uniform(1, 40)))
        found = verdict(levels(stack, 150), stack, 150, 149)
        assert not len(found.disputed), stack
        faint += len(found.underflow) > 0
    assert faint > 50


def test_any_other_zero_and_any_stray_value_is_a_disagreement():
    stack = [bb.Window(8, sinks=4)] * 8
    values = levels(stack, 256)
    values[-1][[2, 100, 199]] = 0.0, 5e-324, 0.0
    found = verdict(values, stack, 256, 255)
    assert found.disputed.tolist() == [[2, 2], [100, 100], [199, 199]]
    assert not len(found.underflow)


def test_a_measurement_ends_at_its_output_so_that_distances_count_from_there():
    stack = [bb.Window(3)] * 2
    values = measure(stack, 12, 7, seed=0, rope=None).values
    assert values.tolist() == bb.influence(stack, 12, 7)[:8].tolist()


def test_a_gradient_lost_in_one_layer_hides_none_lost_in_another():
    stack = [bb.Window(3)] * 2
    top, bottom = levels(stack, 9)
    top[6] = bottom[[4, 8]] = 0.0  # input 4 is read only by position 6; input 8 is not
    assert verdict([top, bottom], stack, 9, 8).disputed.tolist() == [[4, 4], [8, 8]]
    assert verdict([0 * top, 0 * bottom], stack, 9, 8).disputed.tolist() == [[4, 8]]


def test_a_zero_that_the_decay_cannot_explain_is_a_disagreement_beside_true_underflow():
    stack = bb.parse("conv(1), ssm(0.1)")
    values = levels(stack, 512)
    for level in values:
        level[:300] = 0.0  # 0.1^211 is far above float64's floor
    found = verdict(values, stack, 512, 511)
    ((first, last),) = found.disputed
    assert 230 <= first <= 232 and last == 299 and found.underflow.tolist() == [[0, first - 1]]


@pytest.mark.parametrize(
    ("values", "sinks", "back"),
    [([50, 0, 1], 0, 2), ([50, 0, 1], 1, 0), ([1, 200, 1], 0, 1), ([1], 4, 0)],
)
def test_how_far_back_99_percent_of_the_influence_lies_by_hand(values, sinks, back):
    assert distance_99(np.array(values, dtype=float), sinks) == back


def test_measuring_keeps_no_copy_of_every_layers_input_and_knows_its_own_size():
    for text, n in (("window(8)*24", 2**13), ("window(8)*2, ssm(0.999)", 2**12)):
        tracemalloc.start()
        bb.influence(text, n)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak == pytest.approx(cost.memory(bb.parse(text), n, n - 1), rel=0.3)
    assert cost.memory(bb.parse("window(8)*16"), 2**21, 2**21 - 1) < 2.5e9


def test_memory_that_cannot_be_had_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"this needs about 4294967296.0 GiB"):
        check_memory("this", 2**62)
