import numpy as np
import pytest

import blindband as bb

Figure = pytest.importorskip("matplotlib.figure").Figure


@pytest.fixture
def drawn(run, tmp_path, monkeypatch):
    def drawn(command):
        figures = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
        assert run(f"{command} --plot {tmp_path}/a.png")[0] == 0
        return figures[0].axes

    return drawn


def bars(lanes):
    paths = [(lane, path) for lane in lanes.collections for path in lane.get_paths()]
    return [(bool(lane.get_hatch()), *path.get_extents().intervalx) for lane, path in paths]


def test_the_picture_keeps_blind_and_underflow_apart(drawn):
    curves, lanes = drawn("closure.py --decay 0.01")
    assert curves.get_yscale() == "log" and len(curves.lines) == 3
    blind, underflow = bars(lanes)
    assert blind == (False, 3.5, 198.5)
    assert underflow[:2] == (True, 3.5) and underflow[2] < 198


@pytest.mark.parametrize(("flags", "n"), [("--no-measure", 256), ("--context 100M", 100 * 2**20)])
def test_with_no_measurement_the_exact_support_is_drawn(drawn, flags, n):
    (lanes,) = drawn(f"reachable.py --stack window(64k,4) --window {n // 4} {flags}")
    edge = n - n // 4 - 0.5
    assert [bar[1:] for bar in bars(lanes)] == [(3.5, edge), (-0.5, 3.5), (edge, n - 0.5)]


def test_gaps_too_narrow_to_see_are_never_drawn_as_blind(drawn):
    (lanes,) = drawn("reachable.py --stack window(2,stride=2) --context 1M --no-measure")
    assert [bar[1:] for bar in bars(lanes)] == [(-0.5, 2**20 - 0.5)]


def test_each_curve_is_its_stacks_influence_and_each_lane_is_beside_its_name(drawn):
    curves, lanes = drawn("reachable.py --depths 2 8")
    names = [label.get_text() for label in lanes.get_yticklabels()]
    assert names == [line.get_label() for line in curves.lines] == ["depth 2", "depth 8"]
    blind = [path.get_extents() for lane in lanes.collections for path in lane.get_paths()]
    for k, depth in enumerate((2, 8)):
        values = bb.influence([bb.Window(8, 4)] * depth, 256)
        np.testing.assert_array_equal(curves.lines[k].get_ydata(), np.where(values, values, np.nan))
        assert blind[k].contains(100, lanes.get_yticks()[k]) and blind[k].height < 1
        assert blind[k].x1 == 255 - 7 * depth - 0.5
        assert lanes.texts[k].get_text() == "exactly 0"
        assert blind[k].contains(*lanes.texts[k].get_position())
    (sinks,) = curves.patches
    assert (sinks.get_label(), sinks.get_x(), sinks.get_width()) == ("sinks", -0.5, 4)


def test_a_position_with_blind_neighbours_gets_a_marker(drawn):
    curves, _ = drawn("closure.py --stack window(2,stride=4) --context 16")
    assert np.flatnonzero(curves.lines[0].get_markevery()).tolist() == [0, 4, 8, 12]


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--no-measure", ["blind", "can reach it"]),
        ("--sinks 0", ["as it is", "+ full", "+ ssm", "blind"]),
        ("--decay 0.01", ["as it is", "+ full", "+ ssm(0.01)", "sinks", "blind", "underflow"]),
    ],
)
def test_the_key_lists_what_is_drawn(drawn, flags, keys):
    (legend,) = drawn(f"closure.py {flags}")[0].figure.legends
    assert [text.get_text().partition(":")[0] for text in legend.get_texts()] == keys


@pytest.mark.parametrize("script", ["reachable.py", "closure.py"])
def test_the_picture_is_saved_where_it_was_asked_for(printed, tmp_path, script):
    printed(f"{script} --no-measure --plot {tmp_path}/a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_is_refused_before_anything_is_measured(run, tmp_path, monkeypatch):
    (tmp_path / "out.png").mkdir()
    monkeypatch.setattr("blindband.cli.measuring.measure", None)
    status, _, err = run(f"reachable.py --plot {tmp_path / 'out.png'}")
    assert status == 2 and "is a folder" in err
