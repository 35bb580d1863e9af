"""A model's revision, its own code, and changes to its config."""

import copy
import shutil

import huggingface_hub.constants
import pytest
import torch
import transformers

from baton.model import pretrained
from baton.model.prompts import PromptEncoder
from baton.types import ModelSource
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import TensorReader
from baton_rollout.config import ReplicaConfig
from baton_rollout.served_model import ServedModel
from tests.support import models as tiny
from tests.support import vision

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": tiny.CONTEXT}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("asked on stdin"))
    return tiny.save_remote_code(tmp_path / "gain")


@pytest.mark.parametrize("load", [pretrained.load_config, pretrained.load_model, PromptEncoder])
def test_code_that_is_not_trusted_is_refused_in_one_line(remote, load):
    with pytest.raises(ValueError, match=r"\A.*set trust_remote_code.*\Z"):
        load(remote)


def test_trusted_code_gives_the_class_and_the_layout(remote):
    source = ModelSource(remote, trust_remote_code=True)
    config = copy.deepcopy(PromptEncoder(source).config)
    assert type(pretrained.load_model(source)) is pretrained.model_class(config)
    assert "model.gain.weight" in str(SavedNames(config).layout(torch.float32).to_manifest())


def test_a_model_that_the_user_loaded_with_its_code_can_be_published(remote):
    model = tiny.load(remote, trust_remote_code=True)
    assert dict(TensorReader().read(model)).keys() == model.state_dict().keys()


def test_every_part_is_read_at_the_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--baton--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    (repository / "refs/other").write_text("b" * 40)
    tiny.save_tiny("qwen3", repository / "snapshots" / ("a" * 40), template="main")
    other = tiny.save_remote_code(tmp_path / "other")
    transformers.GenerationConfig(eos_token_id=7).save_pretrained(other)
    shutil.copytree(other, repository / "snapshots" / ("b" * 40))

    assert PromptEncoder("baton/tiny").chat_template == "main"
    served = ServedModel.read(ModelSource("baton/tiny", "other", True), ReplicaConfig())
    assert served.prompts.chat_template != "main"
    assert served.eos_ids == {7, tiny.EOS}
    assert hasattr(pretrained.load_model(served.source).model, "gain")
    with pytest.raises(ValueError, match="at revision 'missing'"):
        pretrained.load_config(ModelSource("baton/tiny", "missing"))


def test_the_vllm_options_also_say_how_to_read_the_model():
    options = {"revision": 1234567, "trust_remote_code": True, "hf_overrides": {"a": 1}}
    assert ReplicaConfig(vllm=options).model_source("m") == ModelSource("m", "1234567", True, {"a": 1})


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_new_rope_settings_keep_the_base_frequency(tmp_path, key):
    folder = tiny.save_tiny("qwen3", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    overrides = {key: YARN, "max_position_embeddings": 4 * tiny.CONTEXT}
    served = ServedModel.read(folder, ReplicaConfig(vllm={"hf_overrides": overrides}))
    assert served.max_len == 4 * tiny.CONTEXT
    expected = tiny.tiny_model("qwen3", rope_parameters=YARN | {"rope_theta": 500.0})
    assert pretrained.load_model(served.source).model.rotary_emb.inv_freq.equal(expected.model.rotary_emb.inv_freq)


def test_overrides_are_merged_into_a_sub_config(tmp_path):
    source = ModelSource(vision.save_tiny_qwen3_vl(tmp_path), overrides={"text_config": {"rope_parameters": YARN}})
    rope = pretrained.load_config(source).text_config.rope_parameters
    assert (rope["rope_type"], rope["mrope_section"]) == ("yarn", [6, 5, 5])
