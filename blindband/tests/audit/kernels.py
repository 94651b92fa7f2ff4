"""Random attention kernels: right ones, and the same with a single fault.

The audit knows nothing of this file. Masks come from the oracle's definitions.
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

import blindband as bb
from blindband.tests import oracle

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
TRAITS = ["sharp scores", "an outlier channel", "a massive token", "a large v", "a small v"]
MOST_BLOCKS = 32  # that a softmax is cut into
EVERY_KEY_UP_TO = 6000  # past this, the audit gets inputs=, as a user would pass


def rounded(x, kind):
    if kind != "bfloat16":
        return x.astype(kind, copy=False).astype(np.float64, copy=False)
    # NumPy has no bfloat16. It is a float32's upper half, rounded to the nearest, and ties to even.
    bits = x.astype(np.float32).view(np.uint32)
    bits += 0x7FFF + ((bits >> 16) & 1)
    return (bits & 0xFFFF0000).view(np.float32).astype(np.float64)


@dataclass
class Case:
    layer: object
    arrays: list
    options: dict  # for assert_kernel
    allowed: np.ndarray  # (batch, heads, queries, keys)
    positions: np.ndarray  # (batch, 1, queries, 1)
    ids: np.ndarray  # (batch, keys)
    kind: str  # the float type that weights and outputs are rounded to
    page: int  # keys in a block
    softmax: str
    scale: float
    slopes: np.ndarray  # ALiBi's, (heads, 1, 1); zeros for none
    cap: float  # 0 for none
    cap_last: bool  # the cap comes after the bias
    logits: np.ndarray  # sink logits, (heads, 1, 1)
    rope: bool
    norm: bool
    eager: bool  # q·k is rounded to that type too, as by a plain matmul
    faults: dict = field(default_factory=dict)  # a stage's name: what goes wrong there

    @property
    def is_plain(self):
        extras = [self.slopes.any(), self.cap, np.isfinite(self.logits).any(), self.rope, self.norm]
        return self.scale == self.arrays[0].shape[3] ** -0.5 and not any(extras)

    def reference(self):
        """The same attention in float64, with one dense softmax and no fault."""
        return replace(self, kind="float64", softmax="dense", eager=False, faults={})

    def stage(self, name, value):
        return self.faults.get(name, lambda same: same)(value)

    def scores(self, q, k):
        keys = np.arange(k.shape[2])
        if self.norm:
            q, k = (x / np.sqrt((x * x).mean(3, keepdims=True) + 1e-6) for x in (q, k))
        if self.rope:
            q, k = rotated(q, self.positions), rotated(k, keys[:, None])
        s, bias = q @ k.swapaxes(2, 3) * self.scale, -self.slopes * np.abs(self.positions - keys)
        s = rounded(s, self.kind) if self.eager else s
        if not self.cap:
            return s + bias
        if self.cap_last:
            return self.cap * np.tanh((s + bias) / self.cap)
        return self.cap * np.tanh(s / self.cap) + bias

    def block(self, s, top, counts, totals, v):
        """A block's share of the output and of the denominator, against the maximum `top`."""
        e = np.exp(np.where(counts + totals > 0, s - top, -np.inf))
        return rounded(e * counts, self.kind) @ v, (e * totals).sum(3, keepdims=True)

    def __call__(self, *given):
        share = given[0].shape[1] // given[1].shape[1]
        q, k, v = (rounded(x, self.kind) for x in given)
        q = self.stage("q", q)
        k, v = (x.repeat(share, 1) if share > 1 else x for x in (k, v))
        k, v = self.stage("k", k), self.stage("v", v)
        s = self.stage("scores", self.scores(q, k))
        s = s if self.kind == "float64" else rounded(s, "float32")
        counts = self.stage("mask", self.allowed * 1.0)
        counts = self.faults.get("select", lambda counts, s: counts)(counts, s)
        totals = self.stage("denominator", counts)
        s = np.where(counts + totals > 0, s, -1e30)

        n = s.shape[3]
        size = n if self.softmax == "dense" else max(self.page, n // MOST_BLOCKS)
        top = np.zeros_like(s[..., :1]) + np.maximum(self.logits, -1e30)
        out, total = 0.0, np.exp(self.logits - top)
        for at in (slice(start, start + size) for start in range(0, n, size)):
            own = s[..., at].max(3, keepdims=True)
            new = np.maximum(top, own)
            if self.softmax == "split":  # each block against its own maximum, merged afterwards
                part, mass = self.block(
                    s[..., at], own, counts[..., at], totals[..., at], v[:, :, at]
                )
                weight = self.stage("merge", np.exp(own - new))
                part, mass = part * weight, mass * weight
            else:
                part, mass = self.block(
                    s[..., at], new, counts[..., at], totals[..., at], v[:, :, at]
                )
            old = np.exp(top - new)
            out = out * self.stage("rescale output", old) + part
            total = total * self.stage("rescale total", old) + mass
            top = new
        out = self.stage("output", out / np.where(total > 0, total, 1))
        return rounded(out, self.kind).astype(given[0].dtype)


@lru_cache(maxsize=4)
def turns(positions, shape, half):
    """Each pair of features' rotation. Against 128k keys, this is most of a kernel's time."""
    at = np.frombuffer(positions, np.int64).reshape(shape)
    angle = at * 10_000.0 ** (-np.arange(half) / half)
    return np.cos(angle), np.sin(angle)


def rotated(x, positions):
    half = x.shape[3] // 2
    cos, sin = turns(positions.astype(np.int64).tobytes(), positions.shape, half)
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], 3)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def log_uniform(rng, least, most):
    return round(np.exp(rng.uniform(np.log(least), np.log(most))))


def long_layer(rng, n):
    w = log_uniform(rng, 1024, min(8192, n // 2))
    return pick(rng, bb.Full(), bb.Full(), bb.Window(w), bb.Window(w, 4), bb.Chunk(w))


def long_layout(rng, batch, n, queries):
    """Half of the batches are ragged: one row is full, and the others hold from 16 keys up."""
    if batch == 1 or rng.random() < 0.5:
        return random_layout(rng, batch, n, queries)
    ends = rng.permutation([n, *(log_uniform(rng, 16, n) for _ in range(batch - 1))])
    return {"lengths": ends}, -1 * (np.arange(n) >= ends[:, None]), ends


def random_layer(rng, n, heads):
    w, sinks = int(rng.integers(2, n // 3)), int(pick(rng, 0, 0, 1, 4))
    return pick(
        rng,
        bb.Full(),
        bb.Window(w),
        bb.Window(w, sinks),
        bb.Window(w, sinks, stride=int(rng.integers(3, 12))),
        bb.Window(1 + w // 3, sinks, dilation=int(rng.integers(2, 4))),
        bb.Chunk(w + 1),
        bb.Mask((rng.random((1, heads, n, n)) < 0.3) | np.eye(n, dtype=bool)),
    )


def random_layout(rng, batch, n, queries):
    """Options for assert_kernel, each key's segment, and how many keys each batch row holds."""
    ids, ends = np.zeros((batch, n), dtype=int), np.full(batch, n)
    layout = pick(rng, "plain", "plain", "plain", "packed", "padded", "lengths")
    if layout == "plain":
        return {}, ids, ends
    cuts = rng.integers(1, n // 3, batch)[:, None]
    if layout == "packed":
        ids = 1 * (np.arange(n) >= (cuts if queries < n else pick(rng, cuts, n - cuts)))
    elif layout == "padded":
        ids = -1 * (np.arange(n) < cuts)
    else:
        ends = n - cuts[:, 0]
        return {"lengths": ends}, -1 * (np.arange(n) >= ends[:, None]), ends
    return {"segments": ids}, ids, ends


def allowed_pairs(layer, ids, positions, heads):
    batch, n = ids.shape
    allowed = np.zeros((batch, heads, positions.shape[2], n), dtype=bool)
    for b, query in np.ndindex(batch, positions.shape[2]):
        position = positions[b, 0, query, 0]
        if position < 0 or ids[b, position] == -1:
            continue
        segment = np.flatnonzero(ids[b] == ids[b, position])
        place = int(segment.searchsorted(position))
        if isinstance(layer, bb.Mask):
            allowed[b, :, query][:, segment] = layer.rule[0, :, place, : len(segment)]
        else:
            allowed[b, :, query][:, segment[oracle.read_by(layer, place)]] = True
    return allowed


def like_activations(values, rng):
    """Noise as it is, or with one or two of the traits of a trained model's q, k and v."""
    q, k, v = values
    for trait in rng.choice(TRAITS, pick(rng, 0, 1, 1, 2), replace=False):
        channel, token = rng.integers(q.shape[3]), pick(rng, 0, rng.integers(k.shape[2]))
        if trait == "sharp scores":
            q *= rng.uniform(2, 6)
            k *= rng.uniform(2, 6)
        elif trait == "an outlier channel":
            for x in values:
                x[..., channel] = pick(rng, 1, 5) * x[..., channel] + rng.uniform(-40, 40)
        elif trait == "a massive token":
            k[:, :, token] *= rng.uniform(3, 20)
            v[:, :, token] *= rng.uniform(20, 100)
        else:
            v *= 10 ** rng.uniform(*{"a large v": (1, 2), "a small v": (-4, -2)}[trait])
    return [x.clip(-6e4, 6e4) for x in values]  # float16's range


def short_setting(rng):
    n, width = int(rng.integers(30, 130)), pick(rng, 8, 16, 16, 32, 64)
    batch, key_heads = pick(rng, 1, 1, 2, 3), pick(rng, 1, 2)
    heads = key_heads * pick(rng, 1, 2)
    queries = pick(rng, n, n, 1, int(rng.integers(2, 20)))
    layer = random_layer(rng, n, heads)
    return (
        (batch, heads, key_heads, queries, n, width),
        layer,
        random_layout(rng, batch, n, queries),
    )


def long_setting(rng):
    """A few queries against 4k to 128k keys. The longest have the fewest heads, to save time."""
    n = min(log_uniform(rng, 2**12, 1.2 * 2**17), 2**17)
    batch, heads = pick(rng, (1, 1), (2, 1)) if n > 2**15 else pick(rng, (1, 2), (2, 2), (4, 1))
    queries, layer = pick(rng, 1, 1, 2, 4), long_layer(rng, n)
    options, ids, ends = long_layout(rng, batch, n, queries)
    if n > EVERY_KEY_UP_TO:
        options["inputs"] = rng.integers(n, size=8)
    return (batch, heads, pick(rng, 1, heads), queries, n, 32), layer, (options, ids, ends)


def right_case(rng, setting=short_setting):
    (batch, heads, key_heads, queries, n, width), layer, (options, ids, ends) = setting(rng)
    positions = (ends[:, None] - queries + np.arange(queries))[:, None, :, None]
    kind = pick(rng, *EPS)
    dtype = pick(rng, "float16", "float16", "float32") if kind == "float16" else "float32"
    size = pick(rng, *[1] * 9, 0, 1e-4, 30)  # of the caller's q and k
    shapes = [(batch, heads, queries, width), *[(batch, key_heads, n, width)] * 2]
    values = [rng.standard_normal(x) * y for x, y in zip(shapes, (size, size, 1), strict=True)]
    values = like_activations(values, rng) if size == 1 else values
    has = rng.random(5) < 0.2  # ALiBi, a cap, sink logits, RoPE, a norm
    slopes = 2.0 ** (-pick(rng, 2, 8) * np.arange(1, heads + 1) / heads)
    return Case(
        layer=layer,
        arrays=[x.astype("float64" if kind == "float64" else dtype) for x in values],
        options=options,
        allowed=allowed_pairs(layer, ids, positions, heads),
        positions=positions,
        ids=ids,
        kind=kind,
        page=pick(rng, 8, 16, 32) if n > 64 else 8,
        softmax=pick(rng, "dense", "online", "split"),
        scale=pick(rng, width**-0.5, width**-0.5, width**-0.5, 1.0, 1 / width),
        slopes=slopes[:, None, None] * has[0],
        cap=pick(rng, 5.0, 30.0) * has[1],
        cap_last=pick(rng, True, False),
        logits=rng.normal(0, 1.5, (heads, 1, 1)) if has[2] else np.full((heads, 1, 1), -np.inf),
        rope=has[3],
        norm=has[4],
        eager=rng.random() < 0.3,
    )


def single_faults(case, rng):
    """Each fault by name, as a stage and what happens to its value. Places are drawn at random."""
    batch, heads, queries, n = case.allowed.shape
    keys, at, page = np.arange(n), case.positions, case.page
    read = np.flatnonzero(case.allowed.any(axis=(0, 1, 2)))
    j, other = rng.choice(read), rng.integers(n)
    in_page, row = keys // page == j // page, np.arange(queries)[:, None] == rng.integers(queries)
    own_ids = np.take_along_axis(case.ids[:, None, :, None], np.maximum(at, 0), axis=2)
    causal, same = keys <= at, case.ids[:, None, None] == own_ids
    step = pick(rng, -1, 1)

    def moved(order):
        return lambda x: x[:, :, order]

    def skipping(keep):
        return lambda counts, s: counts * keep(np.where(counts > 0, s, -np.inf))

    def top_k(s):
        return s >= np.sort(s, axis=3)[..., -max(2, n // 8), None]

    def near_the_top(s):
        return s >= s.max(3, keepdims=True) - 3

    swapped = np.where(keys == j, other, np.where(keys == other, j, keys))
    page_twice = np.where(in_page, (keys - page) % n, keys)
    faults = {
        "the mask slips by one": ("mask", lambda m: np.roll(m, step, 3)),
        "the mask is one key wider": ("mask", lambda m: np.maximum(m, np.roll(m, step, 3))),
        "the mask is one key narrower": (
            "mask", lambda m: m * np.maximum(np.roll(m, 1, 3), keys == at)),
        "one pair is flipped": ("mask", lambda m: np.where(row & (keys == other), 1 - m, m)),
        "a block is skipped": ("mask", lambda m: m * ~in_page),
        "a block is not masked": ("mask", lambda m: np.maximum(m, in_page)),
        "the last partial block is dropped": ("mask", lambda m: m * (keys < n // page * page)),
        "the mask is only causal": ("mask", lambda m: 1.0 * causal + 0 * m),
        "the mask of another head or row": ("mask", lambda m: np.roll(m, 1, (0, 1))),
        "a block is counted twice": ("mask", lambda m: m * (1 + in_page)),
        "the top keys alone are kept": ("select", skipping(top_k)),
        "weak keys are skipped": ("select", skipping(near_the_top)),
        "the denominator has its block's future": (
            "denominator", lambda m: np.maximum(m, (keys // page == at // page) & ~causal)),
        "the denominator has evicted keys": ("denominator", lambda m: np.maximum(m, causal & same)),
        "the denominator has other segments": ("denominator", lambda m: np.maximum(m, ~same)),
        "the denominator has one more key": ("denominator", lambda m: np.maximum(m, keys == other)),
        "the denominator lacks a block": ("denominator", lambda m: m * (~in_page | (keys == at))),
        "the output is not rescaled": ("rescale output", lambda old: 1.0 * (old > 0)),
        "the denominator is not rescaled": ("rescale total", lambda old: 1.0 * (old > 0)),
        "splits are merged with equal weights": ("merge", lambda weight: 1.0 * (weight > 0)),
        "k is never read": ("k", np.zeros_like),
        "a row of the output is not written": ("output", lambda out: out * ~row),
    }  # fmt: skip
    faults |= {
        "q is never read": ("q", np.ones_like),
        "the scale is applied twice": ("scores", lambda s: s * case.scale),
        "the scores are in base 2": ("scores", lambda s: s * np.log(2)),
        "the scores are clipped": ("scores", lambda s: s.clip(-1, 1)),
        "one key's score is raised": ("scores", lambda s: s + (keys == j)),
        "half of k's features are dropped": ("k", lambda k: k * (np.arange(k.shape[3]) % 2)),
        "the output is 5% too small": ("output", lambda out: 0.95 * out),
        "v is clipped": ("v", lambda v: v.clip(-2, 2)),
    }
    for name in "kv":
        faults[f"a page of {name} is read twice"] = name, moved(page_twice)
        faults[f"two keys' {name} are swapped"] = name, moved(swapped)
        faults[f"one key's {name} is stale"] = name, lambda x: x * (keys != j)[:, None]
    for name in ("q", "k", "v", "output"):
        faults[f"{name} slips by one position"] = name, lambda x: np.roll(x, step, 2)
        faults[f"{name} of another head"] = name, lambda x: x[:, ::-1]
        faults[f"{name} of another batch row"] = name, lambda x: np.roll(x, 1, 0)

    # A fault is everywhere, or in one head, or in one head of one batch row.
    here = np.zeros((batch, heads, 1, 1), dtype=bool)
    here[
        pick(
            rng,
            (...,),
            (slice(None), rng.integers(heads)),
            (rng.integers(batch), rng.integers(heads)),
        )
    ] = True
    return {name: (stage, _only(here, change)) for name, (stage, change) in faults.items()}


def activation_faults(case, rng):
    """Faults that noise does not show, as they need large scores, outliers or an unusual v."""
    limit = rng.uniform(20, 50)
    faults = {
        "the scores are clamped": ("scores", lambda s: s.clip(-limit, limit)),
        "the scores have a floor": ("scores", lambda s: s.clip(-limit)),
        "q saturates": ("q", lambda q: q.clip(-limit, limit)),
        "k saturates": ("k", lambda k: k.clip(-limit, limit)),
        "v saturates": ("v", lambda v: v.clip(-limit, limit)),
        "the output saturates": ("output", lambda out: out.clip(-limit, limit)),
        "a small v is flushed to zero": ("v", lambda v: v * (np.abs(v) > 6e-5)),
        "the output is in fixed point": ("output", lambda out: np.round(out * 2**24) / 2**24),
    }
    return {name: replace(case, faults=dict([fault])) for name, fault in faults.items()}


def _only(here, change):
    return lambda value, *more: np.where(here, change(value, *more), value)
