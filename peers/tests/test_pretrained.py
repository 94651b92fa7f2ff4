import re

import numpy as np
import pytest
import torch

import blindband as bb
from peers import figures, masked, needle, pretrained, streamed


def test_distilgpt2_is_blind_to_the_band_and_needs_its_sinks(capsys):
    assert pretrained.main(["distilbert/distilgpt2"]) == 0
    out = capsys.readouterr().out
    assert "[0, 3] [213, 255] by the gradient" in out
    assert "as it is: the last logits are bit-identical" in out
    assert "global: the last logits move" in out
    full, sinks, none = map(float, re.findall(r"perplexity.*: (.*)", out.replace(",", "")))
    assert full < sinks < none / 10


@pytest.mark.parametrize(
    ("flag", "stack"), [("--window=32", "window(32, sinks=4)*6"), ("--own", "full*6")]
)
def test_the_distance_beside_the_bound_is_the_one_in_the_data(capsys, tmp_path, flag, stack):
    (row,) = [row for row in figures.stored()["distance"]["rows"] if row["stack"] == stack]
    assert pretrained.main([flag, "--plot", str(tmp_path / "a.png")]) == 0
    assert f"within {row['within']} back; the limit is {row['bound']}" in capsys.readouterr().out
    assert (tmp_path / "a.png").stat().st_size > 10_000


def test_a_text_that_is_too_short_is_refused(tmp_path, capsys):
    (tmp_path / "short.txt").write_text("Too short.")
    assert pretrained.main(["--text", str(tmp_path / "short.txt")]) == 2
    assert "--context of 3 at most" in capsys.readouterr().err


def test_loss_parts_from_full_attention_only_once_the_cache_is_full():
    found = streamed.loss(figures.GPT2, n=192, passages=1, sizes=[64])
    full, sinks, alone = found["full"], found["sinks"][64], found["window"][64]
    assert [*sinks[:2], *alone[:2]] == pytest.approx([*full[:2]] * 2, rel=1e-5)
    assert alone[4] > sinks[4] + 1


def test_a_packed_question_gets_the_answer_that_it_would_get_alone():
    model, _ = masked.load(figures.GPT2)
    x, stack = model.get_input_embeddings()(torch.arange(100, 114)[None]), [bb.Window(5, 1)] * 6
    at, owner = np.r_[:10, 10, 11, 10, 11], np.r_[[0] * 10, 1, 1, 2, 2]
    packed = masked.outputs(model, x, stack, at, (owner == 0) | (owner == owner[:, None]))
    alone = masked.outputs(model, x[:, owner != 1], stack)
    torch.testing.assert_close(packed.logits[0, -1], alone.logits[0, -1])


def test_retrieval_is_scored_at_the_place_asked_for():
    (short,) = streamed.retrieval(figures.SMOL, sizes=[18], trials=4)["lengths"]
    full, streaming = (found["accuracy"] for found in short["stacks"].values())
    assert full.mean() > 0.6 and streaming[:5].mean() < 0.1


def test_the_interval_is_wilsons():
    low, high = streamed.wilson(np.array([0.0, 0.3]), 10)
    for share, end in zip([0.0, 0.3] * 2, [*low, *high], strict=True):  # by its defining equation
        assert (share - end) ** 2 == pytest.approx(1.96**2 * end * (1 - end) / 10, abs=1e-12)
    assert (low < high).all()


def test_a_trained_model_finds_the_needle_on_the_sinks_and_never_in_the_band():
    model = needle.trained(needle.TOPS[0], seed=0)
    found = needle.accuracy(model, trials=16)
    assert found[:4].mean() > 0.7 and found[-8:].mean() > 0.7
    assert found[4:99].mean() == pytest.approx(1 / 8, abs=0.03)
    tokens = needle.haystacks(torch.tensor([0]))[0][0]
    moved = bb.probe(lambda ids: model(ids[None])[0], tokens, inputs=[3, 4, 98, 120])[-1]
    assert np.flatnonzero(moved).tolist() == [3, 120]
