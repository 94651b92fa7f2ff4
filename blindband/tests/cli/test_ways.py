"""The prices of layers that the stack does not show, and the stride's row."""

import json

import numpy as np
import pytest

import blindband as bb
from blindband.describe import stack_text
from blindband.tests import oracle
from blindband.tests.read.configs import config


@pytest.fixture
def saved(tmp_path):
    def save(keys):
        (tmp_path / "config.json").write_text(json.dumps(keys))
        return f"--config {tmp_path} --no-measure"

    return save


@pytest.mark.parametrize(
    ("keys", "scores", "cached"),
    [  # as counted in transformers, from the masks of one pass and the cache that it left
        (config("falcon_h1", 3), 828, 69),
        (config("zamba", 14), 828, 69),
        (config("zamba2"), 2484, 207),
        (config("zamba2", 2, layers_block_type=["mamba", "hybrid"]), 276, 23),
        (config("gemma3n_text", 10, 6, num_kv_shared_layers=5), 1536, 47),
        (config("gemma4_text", 12, 6, num_kv_shared_layers=4), 1782, 65),
    ],
)
def test_every_layer_that_attends_is_priced(ask, saved, keys, scores, cached):
    data = ask(f"closure.py {saved(keys)} --context 23")
    assert data["ways"]["none"] == {"scores": scores, "cached": cached, "cached_peak": cached}
    assert not data["notes"]


def test_attention_beside_a_state_is_resized_by_window_and_connects_the_band(ask, printed, saved):
    falcon = saved(config("falcon_h1", 3))
    windowed, plain = (
        ask(f"closure.py {x} --window 6 --sinks 2 --context 99")
        for x in (falcon, "--stack full*3 --no-measure")
    )
    assert windowed["ways"]["none"] == plain["ways"]["none"] and not windowed["notes"]
    for script in ("closure.py", "reachable.py"):
        assert "recurrent state" not in printed(f"{script} {falcon}")
        assert "Only a recurrent state" in printed(f"{script} {falcon} --window 6")


def test_a_layer_that_reuses_keys_has_scores_and_no_cache_in_every_row(ask, saved):
    gemma = saved(config("gemma3n_text", 10, 6, num_kv_shared_layers=5))
    data = ask(f"closure.py {gemma} --window 4 --context 100")
    w, stride = data["closing_window"], data["closing_stride"]
    back = np.subtract.outer(np.arange(100), np.arange(100))

    def pairs(w, kept=False):
        return int(((back >= 0) & ((back < w) | kept)).sum())

    assert (data["closing_depth"], w, stride) == (63, 21, 13)
    assert {key: (x["scores"], x["cached"]) for key, x in data["ways"].items()} == {
        "none": (10 * pairs(4), 5 * 4),
        "depth": (63 * pairs(4), 33 * 4),
        "window": (10 * pairs(w), 5 * w),
        "stride": (9 * pairs(4) + pairs(4, np.arange(100) % stride == 0), 5 * 4 + 8),
        "full": (10 * pairs(4) + pairs(100), 5 * 4 + 100),
        "ssm": (10 * pairs(4), 5 * 4),
        "all_full": (10 * pairs(100), 5 * 100),
    }


def test_the_stride_closes_the_band_of_any_stack_that_has_a_window(ask):
    rng, closed = np.random.default_rng(0), 0
    for _ in range(60):
        stack = oracle.random_stack(rng, 12, ("window", "strided", "dilated", "chunk", "conv"))
        data = ask(f"closure.py --stack '{stack_text(stack)}' --context 200 --no-measure")
        windows = [k for k, layer in enumerate(stack) if isinstance(layer, bb.Window)]
        assert bool(data["closing_stride"]) == bool(windows and data["blind"])
        assert bool(data["ways"].get("stride")) == bool(data["closing_stride"])
        if data["closing_stride"]:
            top = stack[windows[-1]]
            stack[windows[-1]] = bb.Window(top.w, top.sinks, data["closing_stride"], top.dilation)
            assert bb.reach(stack, 200) == [(0, 199)]
            closed += 1
    assert closed > 30


def test_no_wider_stride_would_do_and_none_is_given_past_the_limit(ask):
    stride = ask("closure.py --stack window(4096)*32 --context 1M")["closing_stride"]
    for wider, spans in ((0, 1), (1, 9)):
        stack = f"window(4096)*31, window(4096, stride={stride + wider})"
        assert len(bb.reach(stack, 2**20)) == spans
    data = ask("closure.py --stack window(4096)*32 --context 5M")
    assert data["closing_stride"] is data["ways"]["stride"] is None


def test_a_size_that_narrows_some_window_is_not_called_wider(run, ask):
    command = "closure.py --stack 'window(4096), window(128)*31' --context 16k --no-measure"
    assert ask(command)["closing_window"] == 513
    assert "one size for all windows: 513 keys" in run(command)[1]
    assert "a wider window: 513 keys" in run(command.replace("4096", "512"))[1]


@pytest.mark.parametrize(("offset", "attending"), [(4, 1), (3, 1), (2, 4), (0, 5)])
def test_zamba_attends_only_at_an_offset_within_its_period(ask, tmp_path, offset, attending):
    keys = {"num_hidden_layers": 14, "attn_layer_period": 3, "attn_layer_offset": offset}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "zamba", **keys}))
    price = ask(f"closure.py --config {tmp_path} --context 24 --no-measure")["ways"]["none"]
    assert (price["scores"], price["cached"]) == (300 * attending, 24 * attending)
