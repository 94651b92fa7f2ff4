import pytest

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
