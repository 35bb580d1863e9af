"""The sizes of layers that differ from each other, or whose configs have names of their own."""

from baton.model import pretrained
from baton_trainer.backend.sizes import ModelSize
from tests.support import families, models
from tests.support.published import PUBLISHED

HIDDEN = models.SIZES["hidden_size"]
HEADS = models.SIZES["num_attention_heads"]


def blocks_in(folder):
    return ModelSize.of(pretrained.load_config(folder)).blocks


def test_each_layer_has_its_own_heads_and_the_router_says_how_many_experts_it_chooses(tmp_path):
    sliding, full = blocks_in(PUBLISHED["gemma4_moe"](tmp_path))
    assert (sliding.queries, sliding.keys, sliding.window) == (HEADS * 32, 2 * 32, 8)
    assert (full.queries, full.keys, full.window) == (HEADS * 64, 64, None)
    assert full.routed == 2 * HIDDEN
    assert full.weights - full.in_use == 2 * 3 * 32 * HIDDEN


def test_latent_attention_counts_its_expanded_heads(tmp_path):
    dense, _ = blocks_in(PUBLISHED["deepseek_v3"](tmp_path))
    assert dense.queries == dense.keys == HEADS * (128 + 64)
    assert dense.inner == models.SIZES["intermediate_size"]


def test_a_layer_without_attention_has_no_queries(tmp_path):
    blocks = blocks_in(PUBLISHED["nemotron_h_moe"](tmp_path))
    assert [block.queries for block in blocks] == [0, 0, HEADS * 32, 0]
    assert [block.recurrent_values for block in blocks] == [4 * 32, 0, 0, 0]
    assert [block.routed for block in blocks] == [0, 2 * HIDDEN, 0, 2 * HIDDEN]


def test_attention_that_does_not_name_its_head_size_divides_the_hidden_state(tmp_path):
    for block in blocks_in(families.save_odd("mpt", tmp_path)):
        assert block.queries == block.keys == HIDDEN
