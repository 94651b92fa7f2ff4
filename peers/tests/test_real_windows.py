"""`assert_model` with a window of the size that models ship with.

For more faults than the tests draw, run `python -m peers.tests.test_real_windows CASES`.
"""

import random
import sys

import pytest
import torch

import blindband as bb
from blindband.tests.read.configs import F, S
from peers import tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
W = 512


def model(name, w, depth=2, **keys):
    keys = tiny.small(name, num_hidden_layers=depth, sliding_window=w, **keys)
    return tiny.stirred(tiny.built(keys))


def masked(when, allows):
    """Where when(start, tokens) holds, the last layer's mask is allows(distance) instead."""

    def plant(built):
        is_padded = [False]  # then the mask is left as it is, as ours would drop the pads

        def look_for_pads(module, args, options):
            mask = options.get("attention_mask")
            is_padded[0] = torch.is_tensor(mask) and mask.ndim == 2 and not mask.all()

        def change(module, args, options):
            at, mask = options["position_ids"][0], options["attention_mask"]
            if is_padded[0] or not when(int(at[0]), len(at)):
                return None
            oldest = max(at[-1] + 1 - mask.shape[-1], 0)  # a static cache has empty slots too
            distance = at[:, None] - oldest - torch.arange(mask.shape[-1])
            mask = torch.where((distance >= 0) & allows(distance), 0.0, -torch.inf)[None, None]
            return args, options | {"attention_mask": mask}

        built.register_forward_pre_hook(look_for_pads, with_kwargs=True)
        built.model.layers[-1].self_attn.register_forward_pre_hook(change, with_kwargs=True)

    return plant


def stored(spoil):
    """After each call, spoil(keys, values) changes what the last layer's cache holds."""

    def plant(built):
        def change(module, args, out):
            cache = out.get("cache") or out.get("past_key_values")
            if cache is not None and "Static" not in type(cache).__name__:
                layer = cache.layers[-1]
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
                spoil(layer.keys, layer.values)

        built.register_forward_hook(change)

    return plant


def faults(w, rng):
    kept, gap, turn = rng.randrange(w // 4, w - 1), rng.randrange(1, w - 1), rng.randrange(2, 5)

    def prefill(start, tokens):
        return start == 0

    def full_decoding(start, tokens):
        return start >= w and tokens == 1

    return {
        "a prefill reads one key more": masked(prefill, lambda d: d <= w),
        "a prefill reads one key fewer": masked(prefill, lambda d: d < w - 1),
        "a prefill has no window": masked(prefill, lambda d: d >= 0),
        "a prefill skips one distance": masked(prefill, lambda d: (d < w) & (d != gap)),
        "decoding on a full cache reads one key fewer": masked(full_decoding, lambda d: d < w - 1),
        "decoding on a full cache reads only the latest": masked(full_decoding, lambda d: d < kept),
        "several tokens on a full cache have no window": masked(
            lambda start, tokens: start >= w and tokens >= turn, lambda d: d >= 0),
        "the cache keeps only its latest values": stored(lambda k, v: v[:, :, :-kept].zero_()),
        "a full cache's keys lag its values": stored(
            lambda k, v: k.copy_(k.roll(int(k.shape[2] >= w - 1), 2))),
    }  # fmt: skip


@pytest.mark.parametrize(("name", "w"), [("mistral", 4096), ("gemma4_text", W), ("gpt_oss", 128)])
def test_a_right_model_passes_in_its_whole_decodes_and_a_budget_of_calls(name, w):
    reusing = {"layer_types": [S, F, S, F], "num_kv_shared_layers": 2}
    keys = {"mistral": {"depth": 1}, "gemma4_text": {"depth": 4, **reusing}}.get(name, {})
    built, calls = model(name, w, **keys), []
    if name == "gemma4_text":  # its own first weights give a softmax so sharp that it is retried
        built = tiny.built(built.config.to_dict())
    built.get_input_embeddings().register_forward_hook(lambda m, a, out: calls.append(out.shape[1]))
    if name == "mistral":
        built.set_attn_implementation("sdpa")
    bb.assert_model(built)
    whole_decodes = 2 * max(calls) + 275  # a plain loop and generate; and the static cache's
    assert len(calls) - whole_decodes < 1000 and max(calls) > w
    assert sum(tokens > 100 for tokens in calls) < 100


@pytest.mark.parametrize("fault", faults(W, random.Random(0)))
def test_a_fault_that_needs_the_real_window_is_found(fault):
    mistral = model("mistral", W, depth=1)
    faults(W, random.Random(0))[fault](mistral)
    with pytest.raises(AssertionError, match="^layer 0"):
        bb.assert_model(mistral)


def test_a_window_that_only_the_cache_obeys_is_an_edge():
    with (
        pytest.warns(UserWarning, match="cache does evict"),
        pytest.raises(AssertionError, match="(?s)cached decoding.*lost"),
    ):
        bb.assert_model(model("llama", W, depth=1))


def test_a_window_past_the_models_context_has_no_edge():
    bb.assert_model(model("phi3", 262_144, depth=1, max_position_embeddings=131_072))


def test_generate_is_run_with_the_models_own_prefill_chunk_size():
    mamba, llama = (model(name, None, depth=1) for name in ("mamba", "llama"))
    for built in (mamba, llama):
        built.generation_config.prefill_chunk_size = 100
    bb.assert_model(llama)
    with pytest.raises(AssertionError, match="^generate.*own prefill_chunk_size=100"):
        bb.assert_model(mamba, chunked=False)


def test_the_context_is_found_under_its_other_names():
    mpt = tiny.built(tiny.small("mpt", n_layers=1, max_seq_len=20))
    bb.assert_model(mpt)
    with pytest.raises(ValueError, match="only 20 positions"):
        bb.assert_model(mpt, n=21)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    dbrx = tiny.built(tiny.small("dbrx", n_layers=1, max_seq_len=16, rope_parameters=rope))
    with pytest.raises(AssertionError, match="RoPE is dynamic.*n=15 or less"):
        bb.assert_model(tiny.stirred(dbrx))


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        rng = random.Random(seed)
        w = round(2 ** rng.uniform(7, 12))
        fault, plant = list(faults(w, rng).items())[seed % len(faults(w, rng))]
        plant(mistral := model("mistral", w))
        try:
            bb.assert_model(mistral)
            print(f"window {w}: PASSED, though {fault}", flush=True)
        except AssertionError as error:
            print(f"window {w}: {fault}: {str(error).splitlines()[0]}", flush=True)
