"""Kinds of fault from public bug reports, written after the audit's checks.

Each is rewritten here in NumPy from its report's description. The numbers are issues and pull
requests on GitHub. Run as `python -m blindband.tests.audit.campaign reported`, or `streams`.
"""

from dataclasses import replace

import numpy as np

from blindband.tests.audit.kernels import pick, rotated, rounded


def e4m3(x):
    """Rounded as float8_e4m3 is: to three bits after the first, and to multiples of 2⁻⁹."""
    step = 2.0 ** np.maximum(np.frexp(x)[1] - 4, -9)
    return np.round(x / step) * step


def ending_in(case, finish):
    """The case's kernel up to its masked scores, and from there finish(scores, v)."""
    if np.isfinite(case.logits).any():
        return None

    def kernel(*given):
        share = given[0].shape[1] // given[1].shape[1]
        q, k, v = (rounded(x, case.kind) for x in given)
        s = np.where(case.allowed, case.scores(q, k.repeat(share, 1)), -1e30)
        return rounded(finish(s, v.repeat(share, 1)), case.kind).astype(given[0].dtype)

    return kernel


def exps(s):
    return np.exp(s - s.max(3, keepdims=True))


def softmax(s):
    return exps(s) / exps(s).sum(3, keepdims=True)


def merged(weigh):
    """Two halves of the keys apart. weigh(lse, other lse, features) gives their shares."""

    def finish(s, v):
        half = s.shape[3] // 2
        parts = s[..., :half], s[..., half:]
        a, b = softmax(parts[0]) @ v[:, :, :half], softmax(parts[1]) @ v[:, :, half:]
        lses = [x.max(3, keepdims=True) + np.log(exps(x).sum(3, keepdims=True)) for x in parts]
        first, second = weigh(*lses, np.arange(v.shape[3]))
        return first * a + second * b

    return finish


def shares(a, b):
    return np.exp(a - np.logaddexp(a, b)), np.exp(b - np.logaddexp(a, b))


def overwritten(a, b, features):
    """The last features find the merged lse where the first half's should be."""
    return shares(np.where(features < 3 * len(features) // 4, a, np.logaddexp(a, b)), b)


def kernel_faults(case, rng):
    """A kernel with each fault, or None where this case has no place for it."""
    heads, n = case.allowed.shape[1], case.allowed.shape[3]
    features = np.arange(case.arrays[2].shape[3])
    descales = rng.uniform(0.5, 2, (heads, 1, 1))

    def staged(**faults):
        return replace(case, faults=faults)

    return {
        # triton-lang/triton 621
        "a fixed head size leaves half the output unwritten": staged(
            output=lambda out: out * (features < len(features) // 2)),
        # flashinfer-ai/flashinfer 5020
        "fp8 numerators over a float32 denominator": ending_in(
            case, lambda s, v: e4m3(exps(s)) @ v / exps(s).sum(3, keepdims=True)),
        # ROCm/aiter 5642
        "weights are normalised before they become fp8": ending_in(
            case, lambda s, v: e4m3(softmax(s)) @ v),
        # vllm-project/vllm 51363
        "each head's fp8 scales are dropped": staged(
            k=lambda k: k * descales, v=lambda v: v / descales),
        # ROCm/rocm-libraries 12227
        "the sink logit is counted twice": replace(case, logits=case.logits + np.log(2)),
        "the sink logit is scaled as a score": replace(case, logits=case.logits * case.scale),
        # sgl-project/sglang 40903
        "a base-2 lse is merged as a natural one": ending_in(
            case, merged(lambda a, b, _: shares(a / np.log(2), b / np.log(2)))),
        # local-inference-lab/vllm 468
        "an lse is overwritten during the merge": ending_in(case, merged(overwritten)),
        # flashinfer-ai/flashinfer 350
        "the cap comes after the mask": case.cap and ending_in(
            case, lambda s, v: softmax(np.where(case.allowed, s, -case.cap)) @ v),
        # NVIDIA/TransformerEngine 3391
        "the cap and the bias change places": replace(case, cap_last=not case.cap_last),
        # sgl-project/sgl-kernel-xpu 491
        "the cap is dropped": replace(case, cap=0),
        # paiml/aprender 2143
        "ALiBi's slopes are one head off": replace(
            case, slopes=case.slopes * 2.0 ** (8 / heads)),
        # NeuraLegion/shainet 110
        "k is rotated twice": case.rope and staged(k=lambda k: rotated(k, np.arange(n)[:, None])),
        # lucidrains/rotary-embedding-torch 11
        "q is rotated as if it began at 0": case.rope and staged(
            q=lambda q: rotated(q, -case.positions[:, :, :1])),
    }  # fmt: skip


def window_cache(rng, dtype):
    """A window with RoPE, as step(fault), where a fault of None gives the right code."""
    w, (wq, wk, wv) = int(rng.integers(3, 10)), rng.normal(0, 8**-0.5, (3, 8, 8))

    def make(fault):
        memo = {}

        def rope(x, at):
            if fault == "the table of angles is kept by length, not offset":
                at = memo.setdefault(len(at), at)
            return rotated(x[None, None], at[:, None])[0, 0]

        def step(x, state):
            start, k, v = state or (0, np.empty((0, 8)), np.empty((0, 8)))
            at, kept = start + np.arange(len(x)), np.arange(start - len(k), start)
            angles_at = at - start + len(k) if fault == "the offset counts the rows kept" else at
            if fault == "cached keys are rotated again":
                k = rope(k, kept)
            if fault == "a ring is not put in order for several tokens" and len(x) > 1 and len(k):
                k, v = (np.roll(y, start % len(k), axis=0) for y in (k, v))
            k, v = np.vstack([k, rope(x @ wk, angles_at)]), np.vstack([v, x @ wv])
            back = at[:, None] - np.r_[kept, at]
            e = np.exp(rope(x @ wq, angles_at) @ k.T / 8**0.5) * ((back >= 0) & (back < w))
            out = x + e / e.sum(1, keepdims=True) @ v
            return out.astype(dtype), (at[-1] + 1, k[-w:], v[-w:])

        return step

    return make


def mamba_block(rng, dtype):
    """A short convolution, then a scan whose decay depends on the token."""
    taps, block = rng.normal(0, 0.6, (pick(rng, 4, 5), 8)), pick(rng, 4, 8, 16)
    history = len(taps) - 1

    def make(fault):
        shared = np.zeros((history, 8))  # what every sequence's convolution starts from

        def step(x, state):
            start, past, h = state or (0, shared.copy(), np.zeros(8))
            end, seen = start + len(x), np.vstack([past, x])
            u = sum(tap * seen[lag : lag + len(x)] for lag, tap in enumerate(taps))
            decays, new_past = 1 / (1 + np.exp(-2 - u)), seen[-history:]
            is_short, resumes = 1 < len(x) < history, start and len(x) > 1
            if fault == "a short chunk's convolution state is not stored" and is_short:
                new_past = past
            if fault == "a short chunk writes to the shared prefix" and is_short:
                shared[:] = new_past
            if fault == "a prefill stores the convolution's outputs" and len(x) > 1:
                new_past = np.vstack([past, u])[-history:]
            if fault == "several tokens share the first one's step size" and resumes:
                decays[:] = decays[0]
            if fault == "the first state decays from the start of its block" and resumes:
                h = h * decays[0] ** (start % block)
            if fault == "the state is lost across a block's edge" and resumes:
                h = h * (start // block == (end - 1) // block)
            out = [h := decay * h + token for decay, token in zip(decays, u, strict=True)]
            return np.array(out, dtype), (end, new_past, h)

        return step

    return make


STREAM_FAULTS = {
    "the table of angles is kept by length, not offset": window_cache,  # rotary-embedding-torch 11
    "the offset counts the rows kept": window_cache,  # rajveer43/VeloxQuant-MLX 389
    "cached keys are rotated again": window_cache,  # NeuraLegion/shainet 110
    "a ring is not put in order for several tokens": window_cache,  # ml-explore/mlx-examples 1000
    "a short chunk's convolution state is not stored": mamba_block,  # vllm-project/vllm 56196
    "a short chunk writes to the shared prefix": mamba_block,  # the same
    "a prefill stores the convolution's outputs": mamba_block,  # state-spaces/mamba 1027
    "several tokens share the first one's step size": mamba_block,  # transformers 46741
    "the first state decays from the start of its block": mamba_block,  # vllm-project/vllm 23279
    "the state is lost across a block's edge": mamba_block,  # syv-ai/qwen38-27b-rtx3090 43
}
