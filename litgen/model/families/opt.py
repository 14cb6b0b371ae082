"""OPT."""

from typing import TYPE_CHECKING

import numpy as np

from litgen.model.families import gpt2
from litgen.model.families.family import Family, Settings, SourceTensor, activation, in_blocks, stored, unsupported

if TYPE_CHECKING:
    from litgen.model.config import Config


def read_config(settings: Settings) -> Settings:
    if not settings.get("layer_norm_elementwise_affine", True):
        raise unsupported("layer_norm_elementwise_affine", "false")
    norm_first = settings.get("do_layer_norm_before", True)
    return gpt2.ARCHITECTURE | dict(
        block_size=settings.get("max_position_embeddings", 2048),
        vocab_size=settings.get("vocab_size", 50272),
        n_layer=settings.get("num_hidden_layers", 12),
        n_embd=settings.get("hidden_size", 768),
        embedding_size=settings.get("word_embed_proj_dim"),
        n_head=settings.get("num_attention_heads", 12),
        intermediate_size=settings.get("ffn_dim", 3072),
        activation=activation(settings.get("activation_function", "relu")),
        bias=settings.get("enable_bias", True),
        norm_after=not norm_first,
        final_norm=norm_first and not settings.get("_remove_final_layer_norm"),
        tie_embeddings=settings.get("tie_word_embeddings", True),
    )


def _position_rows(config: "Config") -> tuple[int, np.ndarray]:
    """Skip the two rows that OPT stores before position 0."""
    return config.block_size + 2, np.arange(config.block_size) + 2


FAMILY = Family(
    read_config,
    {
        "transformer.wte": stored("embed_tokens"),
        "transformer.wpe": stored(SourceTensor("embed_positions", _position_rows)),
        "transformer.project_in": stored("project_in"),
        "transformer.project_out": stored("project_out"),
        "transformer.ln_f": stored("final_layer_norm"),
        **in_blocks(
            "layers.{}.",
            {
                "norm_1": "self_attn_layer_norm",
                "attn.qkv": stored("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                "attn.proj": "self_attn.out_proj",
                "norm_2": "final_layer_norm",
                "mlp.fc": "fc1",
                "mlp.proj": "fc2",
            },
        ),
    },
    prefixes=("model.", "decoder."),
    ignore_suffixes=("decoder.version",),
)
