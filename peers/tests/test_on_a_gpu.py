"""What the audit does for a GPU, shown on a CPU: TF32 is off, and values are converted there."""

import random
from contextlib import suppress
from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import blindband as bb
from blindband.core.arrays import like
from peers.tests.test_as_users_run import model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
B = torch.backends
ON_A_GPU = [B.cuda.matmul, B.cudnn.conv, B.cudnn.rnn]
NEWER = [B, B.cudnn, *ON_A_GPU, B.mkldnn.matmul, B.mkldnn.conv, B.mkldnn.rnn]
OLDER = [
    torch.get_float32_matmul_precision,
    lambda: B.cuda.matmul.allow_tf32,
    lambda: B.cudnn.allow_tf32,
]
WAYS_ON = {
    "cuDNN's default": lambda: None,
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "allow_tf32": partial(setattr, B.cuda.matmul, "allow_tf32", True),
    "the newer flag for matmul": partial(setattr, B.cuda.matmul, "fp32_precision", "tf32"),
    "the newer flag for a GPU": partial(setattr, B.cudnn, "fp32_precision", "tf32"),
    "the newer flag for all": partial(setattr, B, "fp32_precision", "tf32"),
}


def reset():
    torch.set_float32_matmul_precision("highest")
    for flag in NEWER:
        flag.fp32_precision = "none"
    B.cudnn.allow_tf32 = True


@pytest.fixture(autouse=True)
def default_flags():
    torch.manual_seed(0)
    yield
    reset()


def flags():
    """As a user's code reads them."""
    older = dict.fromkeys(OLDER, "raises")
    for read in OLDER:
        with suppress(RuntimeError):
            older[read] = read()
    return [*older.values(), *(flag.fp32_precision for flag in NEWER)]


def as_on_a_gpu(module, args, out):
    """Several tokens are rounded to TF32's 11 bits if any flag allows that. One is not."""
    is_on = any([B.cuda.matmul.allow_tf32, B.cudnn.allow_tf32])
    is_on |= any(flag.fp32_precision == "tf32" for flag in ON_A_GPU)
    return out.half().float() if is_on and out.shape[-2] > 1 else out


def gru_step(keep=1.0):
    gru, project = torch.nn.GRU(8, 8), torch.nn.Linear(8, 8)
    project.register_forward_hook(as_on_a_gpu)
    return lambda x, h: gru(project(x), None if h is None else keep * h)


@pytest.mark.parametrize("way", WAYS_ON)
def test_right_code_passes_however_tf32_was_turned_on_and_a_fault_is_still_named(way):
    llama = model("llama")
    llama.lm_head.register_forward_hook(as_on_a_gpu)
    WAYS_ON[way]()
    before = flags()
    bb.assert_model(llama, n=8)
    bb.assert_stream(gru_step(), torch.randn(8, 8))
    with pytest.raises(AssertionError, match="output 1 is off"):
        bb.assert_stream(gru_step(keep=0.5), torch.randn(8, 8))
    assert flags() == before


def test_from_any_mix_of_flags_all_are_off_inside_and_come_back_after_an_error():
    changes = [partial(torch.set_float32_matmul_precision, x) for x in ("high", "medium")]
    changes += [
        partial(setattr, x, "allow_tf32", on)
        for x in (B.cuda.matmul, B.cudnn)
        for on in (True, False)
    ]
    changes += [
        partial(setattr, x, "fp32_precision", to) for x in NEWER for to in ("tf32", "ieee", "none")
    ]
    rng, inside = random.Random(0), []

    def step(x, state):
        inside[:] = flags()
        raise KeyboardInterrupt

    for _ in range(300):
        reset()
        for change in rng.choices(changes, k=rng.randrange(6)):
            change()
        before = flags()
        with pytest.raises(KeyboardInterrupt):
            bb.assert_stream(step, np.eye(3))
        assert inside[:3] == ["highest", False, False] and inside[5:] == ["ieee"] * 6
        assert flags() == before


def test_a_flag_that_followed_its_parent_still_does():
    B.fp32_precision = "tf32"
    bb.assert_stream(gru_step(), torch.randn(4, 8))
    B.fp32_precision = "ieee"
    assert B.cuda.matmul.fp32_precision == "ieee"


def test_a_jax_step_multiplies_in_full_float32():
    programs = set()

    def step(x, state):
        programs.add(str(jax.make_jaxpr(lambda x: x @ x.T)(x)))
        return x, state

    with jax.default_matmul_precision("tensorfloat32"):
        bb.assert_stream(step, jax.numpy.eye(3))
        assert jax.config.jax_default_matmul_precision == "tensorfloat32"
    assert programs and all("Precision.HIGHEST" in text for text in programs)


def test_a_kernel_is_audited_under_its_users_flags():
    seen = set()

    def kernel(q, k, v):
        seen.add(torch.get_float32_matmul_precision())
        return sdpa(q, k, v, is_causal=True)

    torch.set_float32_matmul_precision("high")
    bb.assert_kernel(kernel, *torch.randn(3, 1, 1, 8, 8), "full")
    assert seen == {"high"}


def test_values_are_moved_to_the_device_before_they_are_broadcast_and_converted():
    copied = []

    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, f, types, args=(), options=None):
            if f is torch.Tensor.copy_:
                copied.append((args[1].device.type, args[1].shape, args[1].dtype))
            return f(*args, **options or {})

    template = torch.empty(8, 32, 4, dtype=torch.bfloat16, device="meta")
    with Copies():
        made = like(template, np.ones(4))
    assert copied == [("meta", (4,), torch.float64)]
    assert (made.shape, made.dtype) == (template.shape, template.dtype)
