"""A seeded sample of the sweep, and misreads that it must catch."""

from dataclasses import replace

import pytest

from blindband.read import families
from blindband.read.rules import always, every
from peers import sweep


def test_a_seeded_sample_has_nothing_wrong(capsys):
    assert sweep.main(["--sample", "20"]) == 0
    assert capsys.readouterr().out.count(" right ") >= 12


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        ("gpt_oss", {"window": 127}, "long, reads"),
        ("gpt_oss", {"rule": every(3)}, "layer 1"),
        ("olmo_hybrid", {"rule": always("F")}, "without attention"),
        ("phi", {"depth": 23}, "24 layers"),
        ("bert", {"needs": {}}, "and [0, 22]"),
    ],
)
def test_a_misread_fails_the_sweep(monkeypatch, capsys, name, change, phrase):
    monkeypatch.setitem(families.FAMILIES, name, replace(families.FAMILIES[name], **change))
    assert sweep.main([name]) == 1 and phrase in capsys.readouterr().out
