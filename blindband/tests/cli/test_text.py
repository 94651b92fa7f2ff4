"""What a user reads, against dense masks and the lesson's dense Jacobian."""

import re
import sys

import numpy as np
import pytest

import blindband as bb
import closure
import reachable
from blindband.cli import display
from blindband.describe import stack_text
from blindband.tests import oracle

WINDOW = reachable.attention(reachable.streaming_mask(64, 8, 4))


def strips(out):
    return re.findall(r"\|(.*)\|", out)


def spans(flags):
    words = [f"[{lo}, {hi}]" for lo, hi in oracle.intervals(flags)]
    if len(words) > 4:
        words[2:-1] = [f"... {len(words) - 3} more ..."]
    return " ".join(words) or "nothing"


def test_every_line_on_reach_equals_boolean_products_on_random_stacks(printed):
    rng, marks = np.random.default_rng(0), set()
    for _ in range(60):
        n = int(rng.integers(2, 200))
        stack, i = oracle.random_stack(rng, n, oracle.KINDS[:-1]), int(rng.integers(n // 2, n))
        flags = f"--stack '{stack_text(stack)}' --context {n} --position {i} --no-measure"
        out, reached = printed(f"reachable.py {flags}"), oracle.paths(stack, n)[i, : i + 1]

        cells = min(64, i + 1)
        parts = np.split(reached, np.arange(1, cells) * (i + 1) // cells)
        picture = "".join("#" if part.all() else "/" if part.any() else "." for part in parts)
        marks |= set(picture)
        closed = printed(f"closure.py {flags}")
        assert strips(out) == [picture]
        assert strips(closed) == ([] if reached.all() else [picture])
        assert re.search(rf"\nas it is +{(~reached).sum()} ", closed)
        assert f"support {spans(reached)} by" in out
        width = f", width {(~reached).sum()}" if not reached.all() else ""
        assert f"blind   {spans(~reached)}{width}\n" in out

        direct = np.arange(i + 1) == i
        for layer in stack:
            direct |= oracle.mask(layer, n)[i, : i + 1] & (not isinstance(layer, bb.SSM))
        more = re.search(rf"reads {re.escape(spans(direct))} directly(, and (\d+) more)?", out)
        assert int(more[2] or 0) == reached.sum() - direct.sum()
        replay = re.search(r"the latest (\d+) tokens?\.", out)
        assert not replay or not reached.all()
    assert marks == set("#/.")


def test_a_measured_strip_is_darker_where_influence_is_larger(printed):
    out = printed("reachable.py --context 64 --depths 3")
    values, (strip,) = reachable.influence([WINDOW] * 3, 64), strips(out)
    logs = np.log(values[values > 0])
    levels = np.round(8 * (logs - logs.min()) / np.ptp(logs)).astype(int)
    assert [mark == "." for mark in strip] == (values == 0).tolist()
    assert [int(mark) - 1 for mark in strip if mark != "."] == levels.tolist()
    assert f"| {values[values > 0].min():.0e} to {values.max():.0e}\n" in out
    assert f"peak    at 63, then {values[:-1].argmax()}; " in out and values.argmax() == 63
    assert f"the sinks hold {100 * values[:4].sum() / values.sum():.3g}%; 99% of the rest" in out


def test_a_measured_strip_keeps_underflow_and_a_partly_blind_cell_apart_from_blind(printed):
    faint = reachable.influence([closure.ssm(1e-9)], 64) < np.finfo(float).tiny
    (strip,) = strips(printed("reachable.py --stack ssm(1e-9) --context 64"))
    assert [mark == "~" for mark in strip] == faint.tolist() and "." not in strip
    (strip,) = strips(printed("reachable.py --window 32 --depths 8"))  # [4, 6] is blind
    assert strip.count("/") == 1 and strip[1] == "/"


def test_the_middle_is_held_against_each_end(printed):
    values = reachable.influence([reachable.attention(np.tri(64, dtype=bool))] * 2, 64)
    middle = values[16:48].mean()
    first, previous, itself = (x.mean() / middle for x in (values[:8], values[55:63], values[63]))
    ratios = f"first 8: {first:.3g}x, previous 8: {previous:.3g}x, itself: {itself:.3g}x"
    out = printed("reachable.py --stack full*2 --context 64")
    assert f"{middle:.1e} untrained, not zero. Against that, {ratios}\n" in out
    assert "middle" not in printed("reachable.py --stack full*2 --context 35")


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        (
            "--depths 8 2 --token 10",
            """At depth 8, output 255 reads [0, 3] [248, 255] directly,
            and 49 more positions by relay.
            To recompute it exactly, replay the sinks and the latest 57 tokens.
            context 256 1,024 4,096
            blind positions 195 963 4,035
            A band appears from context 62 on.
            At context 256 the band vanishes at depth 36; closure.py shows what closing it costs.
            Token 10 is lost at 67: that output is blind to it; so is every later one.""",
        ),
        (
            "--stack chunk(8)*2 --context 9",
            """At depth 2, output 8 reads [8, 8] directly.
            To recompute it exactly, replay the latest 1 token.
            context 9 36 144
            blind positions 8 32 136
            A band appears from context 9 on.
            At context 9 the band stays at every depth; closure.py shows what closing it costs.""",
        ),
        (
            "--stack window(4,1) --context 5 --token 0",
            """At depth 1, output 4 reads [0, 4] directly.
            context 5 20 80
            blind positions 0 15 75
            Nothing is blind here. A band appears from context 6 on.
            Token 0 is never lost: it can reach every later output.""",
        ),
        (
            "--stack full,ssm --context 5",
            """At depth 2, output 4 reads [0, 4] directly.
            Nothing is blind at any context: a full or SSM layer reads the whole past.""",
        ),
    ],
)  # fmt: skip
def test_the_outlook_by_hand(printed, flags, lines):
    assert printed(f"reachable.py {flags}").split("\n\n")[-1].split() == lines.split()


def test_each_route_that_was_taken_is_printed(printed):
    out = printed("reachable.py --depths 2")
    assert "support [0, 3] [241, 255] by formula, [0, 3] [241, 255] measured" in out


def test_one_blind_position_is_a_band(printed):
    out = printed("reachable.py --stack window(4,1) --context 6")
    assert "Nothing is blind" not in out and "the band vanishes at depth 2;" in out


def test_a_flag_leaves_the_depths_as_the_lesson_has_them(printed):
    depths = re.findall(r"^depth (\d+) ", printed("reachable.py --no-measure"), re.MULTILINE)
    assert tuple(map(int, depths)) == tuple(reachable.DEPTHS)


def test_the_installed_command_names_its_installed_twin(printed, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/somewhere/bin/blindband-reachable"])
    assert "; blindband-closure shows" in printed("reachable.py --no-measure")


def test_closures_tables_are_its_json(printed, ask):
    command = "closure.py --context 64 --depth 3 --decay 0.5"
    data, out = ask(command), re.sub(" +", " ", printed(command))
    for key, name in {"none": "as it is", "full": "+ full", "ssm": "+ ssm(0.5)"}.items():
        band = data["added"][key]["measured"]
        assert f"\n{name} {band['band_min']:.2e} {band['band_max']:.2e}\n" in out
    names = ["as it is 38", "more depth: 9 layers 0", "a wider window: 21 keys 0"]
    names += ["a stride in layer 3: 15 0", "one full layer, added 0", "one SSM layer, added 0"]
    names += ["full in every layer 0"]
    for name, way in zip(names, data["ways"].values(), strict=True):
        assert f"\n{name} {way['scores']:,} {way['cached_peak']:,}\n" in out


@pytest.mark.parametrize("flag", ["--measure", "--no-measure"])
def test_closures_strip_and_its_key_are_reachables(printed, flag):
    one, other = (printed(f"{x} {flag}") for x in ("closure.py", "reachable.py --depths 8"))
    assert strips(one)[0] == strips(other)[0]
    assert one.splitlines()[1] == other.splitlines()[1]
    assert ("log influence" in one) == (flag == "--measure") != ("# reachable" in one)


def test_a_power_of_ten_is_written_as_python_writes_it():
    for x in [9.996e-104, 9.999, *10 ** np.random.default_rng(0).uniform(-300, 3, 50)]:
        assert display.power(np.log10(x)) == f"{x:.2e}"


@pytest.mark.parametrize("script", ["reachable.py", "closure.py"])
def test_a_band_that_only_the_stacks_own_state_closes_is_said_to_be_faint(
    printed, script, tmp_path
):
    out = printed(f"{script} --stack window(8,4)*8,ssm(0.9) --no-measure")
    assert "Only a recurrent state connects the band [4, 198]" in out
    assert re.search(rf"0.9\^\(i-j\) +{0.9**57:.2e} +{0.9**154:.2e} +{0.9**251:.2e}\n", out)
    assert "recurrent state connects" not in printed(f"{script} --stack ssm,full --no-measure")
    (tmp_path / "config.json").write_text('{"model_type": "recurrent_gemma"}')
    for source in (f"--config {tmp_path}", "--stack ssm,window(8)"):
        out = printed(f"{script} {source}")
        assert "Only a recurrent state connects" in out and "^(i-j)" not in out


def test_the_default_output_holds_only_what_was_asked_about(run):
    for script in ("reachable.py", "closure.py"):
        _, out, err = run(f"{script} --context 1M")
        assert len(strips(out)) == 1 and "^(i-j)" not in out and not err
    assert "0.9^(i-j)" in run("closure.py --context 1M --decay 0.9")[1]
    assert "skipped" in run("reachable.py --context 1M --rope 8")[2]


def test_help_says_that_a_flag_hands_over_to_the_package(capsys):
    with pytest.raises(SystemExit):
        closure.main(["--help"])
    assert "edits to those scripts have no effect" in " ".join(capsys.readouterr().out.split())


def test_float32_is_said_to_lose_the_far_end_only_if_it_does(printed):
    assert "float32 rounds away" not in printed("closure.py --decay 0.94 --no-measure")
    assert "resolution" not in printed("closure.py --decay 1 --no-measure")
    assert "1.00e-502" in printed("closure.py --decay 0.01 --no-measure")


@pytest.mark.parametrize(
    "scan",
    [lambda v, a, b: v, lambda v, a, b, right=closure.scan: right(v, a * 0.999, b)],
    ids=["no state", "another decay"],
)
def test_the_lesson_fails_if_its_scan_is_wrong(run, monkeypatch, scan):
    monkeypatch.setattr(closure, "scan", scan)
    status, out, err = run("closure.py")
    assert status == 1 and "the bare SSM" in err and "underflow" not in out


def test_the_lesson_says_when_there_is_no_band_to_close(run, monkeypatch):
    monkeypatch.setattr(closure, "DEPTH", 36)
    assert run("closure.py")[:2] == (0, "All 256 inputs reach the last output: no band to close.\n")
