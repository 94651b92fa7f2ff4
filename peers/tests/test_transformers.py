"""The config reader's test cases, against the models that transformers builds from them."""

import json
import warnings
from contextlib import suppress
from itertools import product

import pytest
from transformers import AutoConfig, DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import blindband as bb
from blindband.read.config import read_config
from blindband.read.known_families import FAMILIES
from blindband.tests.read.configs import CASES
from peers import sweep, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NO_AUTO_MODEL = ("diffusion_gemma_text", "mllama_text_model")  # the sweep builds mllama whole
BUILT = [keys for keys, _ in CASES if keys["model_type"] not in NO_AUTO_MODEL]


@pytest.mark.parametrize("keys", BUILT, ids=lambda keys: keys["model_type"])
def test_each_layer_and_each_depth_reads_what_autograd_finds(keys):
    assert sweep.mismatch(bb.from_config(keys), sweep.measured(tiny.small(**keys))) == ""


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"lfm2_moe"}))
def test_a_file_with_its_keys_left_out_reads_as_one_with_the_defaults_spelled_out(name):
    needs = FAMILIES[name].causal_only_if
    spelled_out = json.loads(AutoConfig.for_model(name, **needs).to_json_string())
    assert bb.from_config({"model_type": name, **needs}) == bb.from_config(spelled_out)


def test_140_causal_types_are_read_from_their_default_configs():
    read = 0
    for name in set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {"gemma4_assistant"}:
        with suppress(ValueError):
            read += bool(bb.from_config(AutoConfig.for_model(name).to_dict()))
    assert read >= 140


def test_a_config_object_and_a_nested_mistral_are_read_as_transformers_builds_them():
    inner = tiny.small("mistral", num_hidden_layers=2, sliding_window=6)
    inner["layer_types"] = ["full_attention", "sliding_attention"]
    llava = tiny.small("llava") | {"text_config": inner}
    built = tiny.config(llava).text_config
    assert type(built).__name__ == "MistralConfig"
    assert bb.from_config(llava) == bb.from_config(built) == [bb.Window(6)] * 2
    assert (
        bb.from_config(tiny.config(inner)) == bb.from_config(inner) == bb.parse("full, window(6)")
    )


@pytest.mark.parametrize(
    "name", "llama mistral mixtral phi3 starcoder2 gpt_neo qwen2 qwen3_moe gemma2 jamba".split()
)
def test_a_stray_key_is_said_to_evict_just_if_the_cache_obeys_it(name):
    window, chunk = {"sliding_window": 5}, {"attention_chunk_size": 7}
    for stray in (window, chunk, window | chunk):
        keys = {"model_type": name, **stray}
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            in_use = {layer.extent for layer in bb.from_config(keys)}
        said = {stray[str(x.message).split()[0]] for x in notes if "evict" in str(x.message)}
        layers = DynamicCache(config=tiny.config(keys)).layers
        assert said == {getattr(x, "sliding_window", None) for x in layers} & {5, 7} - in_use


def test_zambas_layers_that_attend_are_those_that_transformers_builds():
    for period, offset in product((1, 3, 6), range(8)):
        keys = {"num_hidden_layers": 14, "attn_layer_period": period, "attn_layer_offset": offset}
        built = [x == "hybrid" for x in AutoConfig.for_model("zamba", **keys).layers_block_type]
        scoring = read_config({"model_type": "zamba", **keys}).attending.scoring
        assert [layer == bb.Full() for layer in scoring] == built
