import random
from contextlib import suppress

import numpy as np
import pytest

import blindband as bb
from blindband.describe import stack_text
from blindband.tests import oracle


@pytest.mark.parametrize(
    "text",
    [
        "(window(1024)*5, full)*2",
        " ( Window( 1024 ) * 5 ,\n FULL() ) * 2, ",
        "2*[5*window(w=1k, stride=None), full]",
        "(window(1_024, 0)*5,full)*2",
        "(window(1.0 K)*5,full)*2",
    ],
)
def test_spelling_does_not_matter(text):
    assert bb.parse(text) == ([bb.Window(1024)] * 5 + [bb.Full()]) * 2


@pytest.mark.parametrize(
    "text",
    [
        "(window(512)*5, full)*4, window(512)*2",
        "(ssm*4, full, ssm*3)*4",
        "window(8, sinks=4, stride=64, dilation=2), chunk(3), conv(1), ssm(0.5)",
    ],
)
def test_a_stack_prints_back_with_its_repeats_folded(text):
    assert stack_text(bb.parse(text)) == text


def test_a_fraction_of_a_unit_is_read_as_flags_read_it():
    assert bb.parse("window(1.5k), chunk(.5M)") == [bb.Window(1536), bb.Chunk(2**19)]


def test_a_printed_stack_parses_to_itself():
    rng = np.random.default_rng(0)
    for _ in range(100):
        layers = oracle.random_stack(rng, 1, oracle.KINDS[:-1], deepest=3)
        stack = [layers[k] for k in rng.integers(len(layers), size=rng.integers(1, 30))]
        assert bb.parse(stack_text(stack)) == stack


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "characters"),
        ("windw(8)", "windw"),
        ("global", "'global' is not a layer.*write full"),
        ("(window(8)*5, Global)*2", "'global' is not a layer.*write full"),
        ("window(8), global attention", "'global' is not a layer.*write full"),
        ("window", "missing"),
        ("window(8, sink=4)", "sink"),
        ("window(8, sinks=1, sinks=2)", "twice|repeated"),
        ("window(8", "never closed"),
        ("window(8,192)", "one number or two"),
        ("window(1.3k)", "'1.3k' is not a whole number"),
        ("window(1e3k)", "'1e3k' is not a whole number"),
        ("window(1,024k)", "one number or two"),
        ("Window(4k", "'Window.4k'"),
        ("window(-8)", "from 1"),
        ("window(2**3)", "expected a number"),
        ("full*0", "repeat count"),
        ("full*full", "expected a number"),
        ("full + ssm", "commas"),
        ("((full*9999)*9999)*9999", "10,000"),
        ("full*9999, full*9999", "10,000"),
        pytest.param("full" + "*1" * 2000, "deeply", id="deep"),
    ],
)
def test_bad_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        bb.parse(text)


def test_text_is_never_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="expected a number"):
        bb.parse("window(open('made', 'w').write('x'))")
    assert not list(tmp_path.iterdir())


def test_text_that_is_accepted_loses_no_layer():
    noise = [*"#\\'\";:\n\r\t\f\0\x1a\u2028\ufeff()[],", "if ", " or ", "//", "# local\\n", "..."]
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        parts = ["window(8)", ",", "full", ",", "conv(2)"]
        for _ in range(rng.randint(1, 3)):
            parts.insert(rng.randint(0, len(parts)), rng.choice(noise))
        with suppress(ValueError):
            assert bb.parse("".join(parts)) == [bb.Window(8), bb.Full(), bb.Conv(2)]
            accepted += 1
    assert accepted > 100
    with pytest.raises(ValueError, match="comment"):
        bb.parse("window(8)*4,  # local\n full")
