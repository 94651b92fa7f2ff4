"""A seeded sample of the sweep, and misreads that it must catch."""

from dataclasses import replace

import pytest

from blindband.read import known_families
from blindband.read.rules import all_full, full_every
from peers import sweep, tiny


def test_a_seeded_sample_has_nothing_wrong(capsys):
    assert sweep.main(["--sample", "10"]) == 0
    assert capsys.readouterr().out.count(" right ") >= 6


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        ("gpt_oss", {"window": 127}, "long, reads"),
        ("gpt_oss", {"rule": full_every(3)}, "layer 1"),
        ("olmo_hybrid", {"rule": all_full}, "without attention"),
        ("zamba", {"hybrid": None}, "scores is 3588, not 0"),
        ("phi", {"depth": 23}, "24 layers"),
        ("bert", {"causal_only_if": {}}, "and [0, 22]"),
    ],
)
def test_a_misread_fails_the_sweep(monkeypatch, capsys, name, change, phrase):
    monkeypatch.setitem(
        known_families.FAMILIES, name, replace(known_families.FAMILIES[name], **change)
    )
    assert sweep.main([name]) == 1 and phrase in capsys.readouterr().out


def test_the_audit_raises_no_alarm_that_a_plain_comparison_does_not_confirm(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "DEPTH", 2)
    assert sweep.main(["--audit", "xlm", "gpt2", "mamba", "xlnet", "mbart"]) == 0
    assert "0 missed, 1 right, 1 padding, 2 fault, 1 refused" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "verdict"), [(AssertionError, "false alarm"), (KeyError, "crash")]
)
def test_a_false_alarm_or_a_crash_fails_the_sweep(monkeypatch, capsys, error, verdict):
    def audit(model):
        raise error("layer 0")

    monkeypatch.setattr(sweep.bb, "assert_model", audit)
    assert sweep.main(["--audit", "gpt2"]) == 1 and f"1 {verdict}" in capsys.readouterr().out


def test_only_a_state_that_drifts_in_bfloat16_confirms_an_alarm_there():
    keys = {"num_hidden_layers": 4, "num_local_experts": 1, "num_experts_per_tok": 1}
    minimax, mixtral = (
        tiny.stirred(tiny.built(tiny.small(x, **keys))) for x in ("minimax", "mixtral")
    )
    assert sweep.drift(minimax) > sweep.DRIFTS > sweep.drift(mixtral)


def test_a_padded_batch_that_the_audit_passes_wrongly_fails_the_sweep(monkeypatch, capsys):
    monkeypatch.setattr(sweep.bb, "assert_model", lambda model: None)
    assert sweep.main(["--audit", "mbart"]) == 1 and "1 missed" in capsys.readouterr().out
