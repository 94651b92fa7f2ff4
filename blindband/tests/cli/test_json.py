"""Every JSON field, against the lesson's dense Jacobian or dense masks."""

import json

import numpy as np
import pytest

import blindband as bb
import closure
import reachable
from blindband.tests import oracle

WINDOW = reachable.attention(reachable.streaming_mask(64, 8, 4))


def near(value):
    return pytest.approx(value, rel=1e-9, abs=0)


@pytest.mark.parametrize("seed", [0, 7])
def test_every_field_of_reachable(ask, seed):
    values = reachable.influence([WINDOW] * 3, 64, seed)
    within = next(d for d in range(60) if values[63 - d :].sum() >= 0.99 * values[4:].sum())
    measured = {"support": [[0, 3], [42, 63]], "underflow": [], "blind_max": 0.0}
    measured |= {"peak": values.argmax(), "distance_99": within}
    measured |= {"sink_share": near(values[:4].sum() / values.sum())}
    sets = {"support": [[0, 3], [42, 63]], "blind": [[4, 41]], "direct": [[0, 3], [56, 63]]}
    assert ask(f"reachable.py --context 64 --depths 3 --seed {seed}") == {
        "context": 64,
        "position": 63,
        "stack": "window(8, sinks=4)*3",
        "depths": [{"depth": 3, **sets, "replay": 22, "measured": measured}],
        "growth": [{"context": n, "width": n - 26} for n in (64, 256, 1024)],
        "first_blind_context": 27,
        "closing_depth": 9,
        "notes": [],
        "disagreements": [],
    }


def bill(text):
    masks = [oracle.mask(layer, 64) for layer in bb.parse(text)]
    cached = sum(m[-1].sum() for m in masks)
    return {"scores": sum(m.sum() for m in masks), "cached": cached, "cached_peak": cached}


@pytest.mark.parametrize("seed", [0, 7])
def test_every_field_of_closure(ask, seed):
    tops = {"none": [], "full": [reachable.attention(np.tri(64, dtype=bool))]}
    added, own = {}, "window(8, sinks=4)*3"
    for name, top in (tops | {"ssm": [closure.ssm(0.5)]}).items():
        band = reachable.influence([WINDOW] * 3 + top, 64, seed)[4:42]
        measured = {"band_min": near(band.min()), "band_max": near(band.max()), "underflow": []}
        added[name] = {"blind": [] if top else [[4, 41]], "measured": measured}
    ways = {"none": own, "depth": "window(8, sinks=4)*9", "window": "window(21, sinks=4)*3"}
    ways["stride"] = "window(8, sinks=4)*2, window(8, sinks=4, stride=15)"
    ways |= {"full": f"{own}, full", "ssm": own, "all_full": "full*3"}
    assert ask(f"closure.py --context 64 --depth 3 --decay 0.5 --seed {seed}") == {
        "context": 64,
        "position": 63,
        "stack": own,
        "blind": [[4, 41]],
        "added": added,
        "ssm_kernel_min": 2.0**-59,
        "ssm_kernel": {
            "min_log10": near(np.log10(2.0**-59)),
            "underflow": False,
            "bfloat16": {"below_from": 8, "decay_needed": near(2 ** (-7 / 59))},
            "float32": {"below_from": 24, "decay_needed": near(2 ** (-23 / 59))},
        },
        "closing_depth": 9,
        "closing_window": 21,
        "closing_stride": 15,
        "ways": {name: bill(text) for name, text in ways.items()},
        "notes": [],
        "disagreements": [],
    }


def test_a_leak_shows_in_the_fields_that_are_otherwise_zero_or_empty(run, monkeypatch):
    monkeypatch.setattr(bb.Window, "allows", lambda x, q, k: k <= q)
    monkeypatch.setattr(bb.Window, "keys", lambda x, rows, n: np.arange(n))
    leaked = reachable.influence([reachable.attention(np.tri(64, dtype=bool))], 64)[4:56].max()
    status, out, _ = run("reachable.py --context 64 --depths 1 --json")
    (row,) = (data := json.loads(out))["depths"]
    assert (row["measured"]["blind_max"], row["measured"]["support"]) == (near(leaked), [[0, 63]])
    assert status == 1 and "[4, 55]" in data["disagreements"][0]
    data = json.loads(run("closure.py --context 64 --depth 1 --json")[1])
    assert data["added"]["none"]["measured"]["band_max"] == near(leaked)


def test_underflow_is_listed_where_the_dense_jacobian_has_it(ask):
    faint = reachable.influence([WINDOW, closure.ssm(1e-9)], 64) < np.finfo(float).tiny
    data = ask("closure.py --context 64 --depth 1 --decay 1e-9")
    assert data["added"]["ssm"]["measured"]["underflow"] == [[*x] for x in oracle.intervals(faint)]
    assert faint.any() and data["ssm_kernel"]["underflow"] is True


def test_fields_with_nothing_to_say_are_null_or_absent(ask):
    chunks = ask("closure.py --stack chunk(16) --no-measure")
    assert [chunks[key] for key in ("closing_depth", "closing_window")] == [None, None]
    assert chunks["ways"]["depth"] is chunks["ways"]["window"] is None
    full = ask("closure.py --stack full --context 8")
    assert full["ssm_kernel"] is full["ssm_kernel_min"] is full["added"]["ssm"]["measured"] is None
    assert list(full["ways"]) == ["none", "all_full"]
    assert ask("reachable.py --stack ssm")["first_blind_context"] is None
    assert "first_blind_context" not in ask("reachable.py --stack window(2,stride=4)")


def test_position_and_rope_reach_the_measurement(ask):
    data = ask("reachable.py --depths 2 --position 40 --rope 8")
    values = bb.influence([bb.Window(8, 4)] * 2, 256, 40, rope=8)
    assert data["position"] == 40
    assert data["depths"][0]["measured"]["sink_share"] == near(values[:4].sum() / values.sum())


@pytest.mark.parametrize(
    ("flags", "replay"),
    [
        ("--stack window(4)*3", 10),
        ("--stack window(4,sinks=2)*3 --position 1", 0),
        ("--stack window(4,sinks=2)*3 --position 9", 8),
        ("--stack window(2,sinks=1,stride=100)", 156),
        ("--stack chunk(8)*3 --position 10", 3),
        ("--stack ssm", 256),
    ],
)
def test_replay_counts_the_latest_tokens_that_cover_the_support(ask, flags, replay):
    assert ask(f"reachable.py {flags}")["depths"][0]["replay"] == replay


def test_lost_at_follows_the_token_past_the_context(ask, printed):
    assert (
        ask("reachable.py --stack window(4096,4)*32 --token 1000 --no-measure")["lost_at"]
        == 132_041
    )
    assert ask("reachable.py --token 0 --no-measure")["lost_at"] is None
    assert "may bring it back" in printed("reachable.py --stack window(3,dilation=2) --token 5")


def test_the_peak_of_the_cache_is_shown_and_not_its_last_size(ask, printed):
    command = "closure.py --stack chunk(8192)*24 --context 131073"
    way = ask(command)["ways"]["none"]
    assert (way["cached"], way["cached_peak"]) == (24, 196_608) and "196,608" in printed(command)


def test_a_state_is_direct_in_the_json_but_not_in_the_text(ask, printed):
    command = "reachable.py --stack window(4),ssm --context 20"
    assert ask(command)["depths"][0]["direct"] == [[0, 19]]
    assert "[16, 19] directly, and 16 more positions through a recurrent state" in printed(command)
