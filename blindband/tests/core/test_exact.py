import warnings

import numpy as np
import pytest

import blindband as bb
from blindband.tests import oracle


def test_reach_equals_boolean_matrix_products_on_random_stacks():
    rng = np.random.default_rng(0)
    for _ in range(200):
        n = int(rng.integers(1, 100))
        stack = oracle.random_stack(rng, n)
        paths = oracle.paths(stack, n)
        for i in rng.integers(n, size=4):
            assert bb.reach(stack, n, i) == oracle.intervals(paths[i]), (stack, n, i)


def test_a_thousand_layers_answer_at_a_trillion_positions():
    stack = [bb.Window(4096, sinks=4)] * 1000
    assert bb.reach(stack, 10**12) == [(0, 3), (10**12 - 1 - 4_095_000, 10**12 - 1)]


def test_strides_and_dilations_answer_at_a_million_positions():
    n = 2**20
    assert bb.reach([bb.Window(2, dilation=2**k) for k in range(20)], n) == [(0, n - 1)]
    assert len(bb.reach([bb.Window(8, stride=64)] * 3, n)) == n // 64 + 1


def test_the_largest_sizes_do_not_overflow():
    huge = bb.Window(np.int64(2**40), dilation=np.int64(2**40))
    assert bb.reach([huge] * 3, 9) == oracle.intervals(bb.influence([huge] * 3, 9)) == [(8, 8)]


def test_a_longformer_rule_reads_both_sides_and_relays_through_its_global_token():
    layer = bb.Mask(lambda b, h, q, kv: (abs(q - kv) <= 2) | (q == 0) | (kv == 0))
    assert bb.reach([layer], 16384, 100) == [(0, 0), (98, 102)]
    assert bb.reach([layer] * 2, 16384, 100) == [(0, 16383)]
    assert oracle.intervals(bb.influence([layer], 200, 100)) == [(0, 0), (98, 102)]


def test_a_rule_allows_what_any_head_allows():
    layer = bb.Mask(lambda b, h, q, kv: q - kv == 2 * (h + 1), heads=2)
    assert bb.reach([layer], 10) == [(5, 5), (7, 7), (9, 9)]


def test_a_rule_that_depends_on_the_head_or_the_batch_row_is_refused():
    def by_head(b, h, q, kv):
        return (kv <= q) & (q - kv < np.array([2, 2, 2, 16])[h])

    assert bb.reach([bb.Mask(by_head, heads=4)], 64) == [(48, 63)]
    with pytest.raises(ValueError, match="depends on h.*heads=H"):
        bb.reach([bb.Mask(by_head)], 64)
    with pytest.raises(ValueError, match="depends on b"):
        bb.reach([bb.Mask(lambda b, h, q, kv: q - kv == b)], 64)
    assert bb.reach(bb.Mask(lambda b, h, q, kv: by_head(b, 0, q, kv)), 64) == [(62, 63)]


def test_a_rule_is_asked_about_no_batch_row_or_head_that_it_was_not_said_to_have():
    asked = set()

    def rule(b, h, q, kv):
        asked.update(np.ravel(b), np.ravel(h))
        return kv < 3

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert bb.reach([bb.Mask(rule)], 9) == [(0, 2), (8, 8)]
    assert asked == {0}


@pytest.mark.parametrize(("axis", "name"), [(0, "b"), (1, "h")])
@pytest.mark.parametrize("odd", [0, 1, 7])
def test_one_odd_head_or_batch_row_is_enough_for_that_refusal(axis, name, odd):
    def rule(*indices):
        return (indices[axis] == odd) & (indices[3] == 0)

    with pytest.raises(ValueError, match=f"depends on {name}"):
        bb.reach([bb.Mask(rule)], 64)


def test_a_key_is_kept_if_every_later_position_reads_it():
    rng = np.random.default_rng(3)
    for _ in range(40):
        for layer in oracle.random_stack(rng, 20, ("window", "strided", "dilated")):
            mask = oracle.mask(layer, 400)
            assert [layer.keeps(j) for j in range(20)] == [mask[j:, j].all() for j in range(20)]


def test_a_4d_mask_allows_what_any_batch_row_or_head_allows():
    array = np.zeros((2, 3, 8, 8), dtype=bool)
    array[1, 0, 7, 2] = array[0, 2, 7, 4] = True
    assert bb.reach([bb.Mask(array)], 8) == [(2, 2), (4, 4), (7, 7)]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bb.Window(0), "window's w"),
        (lambda: bb.Window(2.5), "whole number"),
        (lambda: bb.Window(True), "whole number"),
        (lambda: bb.Window(4, sinks=-1), "sinks"),
        (lambda: bb.Window(4, stride=0), "stride"),
        (lambda: bb.Chunk(0), "chunk's c"),
        (lambda: bb.Conv(0), "conv's k"),
        (lambda: bb.Mask(np.eye(2, dtype=bool), heads=0), "mask's heads"),
        (lambda: bb.SSM(0), "decay"),
        (lambda: bb.SSM(float("nan")), "decay"),
        (lambda: bb.Mask(np.zeros((3, 3))), "boolean"),
        (lambda: bb.Mask(np.ones((4, 3), bool)), "shape"),
        (lambda: bb.reach([bb.Mask(np.ones((3, 4), bool))], 4), "shape"),
        (lambda: bb.reach([bb.Mask(np.eye(3, dtype=bool))], 4), "context is 4"),
        (lambda: bb.reach([bb.Mask(lambda b, h, q, kv: q > kv and kv > 1)], 4), "&"),
        (lambda: bb.reach([bb.Mask(lambda b, h, q, kv: q - kv)], 4), "booleans"),
        (lambda: bb.reach([bb.Mask(lambda b, h, q, kv: q > kv)], 2**20), "with a Mask"),
        (lambda: bb.reach([bb.Window(2, stride=2)], 2**30), "strides"),
        (lambda: bb.reach([], 4), "number of layers"),
        (lambda: bb.reach("fool", 4), "not a layer"),
        (lambda: bb.reach([bb.Full], 4), "holds layers"),
        (lambda: bb.reach([bb.Full()], 0), "context"),
        (lambda: bb.reach([bb.Full()], 4, 4), "position"),
        (lambda: bb.influence([bb.Window(2)], 2**22), "context must be"),
        (lambda: bb.influence([bb.Window(2)] * 99, 2**20), "depth"),
        (lambda: bb.influence([bb.Full()], 2**20), "pairs"),
        (lambda: bb.influence([bb.Full()], 4, seed=-1), "seed"),
        (lambda: bb.influence([bb.Full()], 4, rope=0), "RoPE"),
    ],
)
def test_a_bad_argument_is_a_value_error_that_names_it(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("stack", ["window(3)", bb.Window(3)])
def test_a_stack_may_be_text_or_one_layer(stack):
    assert bb.reach(stack, 9) == oracle.intervals(bb.influence(stack, 9)) == [(6, 8)]
    assert bb.lost_at(stack, 2) == 5


def test_a_mask_is_asked_about_every_row_of_a_large_set():
    n = 800  # the top layer reads the even rows of the upper half, and each of those one key
    top, below = np.zeros((2, n, n), dtype=bool)
    top[-1, 400::2] = below[np.arange(400, n), np.arange(400)] = True
    stack = [bb.Mask(below), bb.Mask(top)]
    assert bb.reach(stack, n) == oracle.intervals(oracle.paths(stack, n)[-1])
