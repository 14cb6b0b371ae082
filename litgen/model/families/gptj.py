"""GPT-J."""

from typing import TYPE_CHECKING

import numpy as np

from litgen.model.families.family import Family, Settings, SourceTensor, activation, in_blocks, stored

if TYPE_CHECKING:
    from litgen.model.config import Config


def read_config(settings: Settings) -> Settings:
    width = settings.get("n_embd", 4096)
    heads = settings.get("n_head", 16)
    rotary_size = (settings.get("rotary_dim", 64) or width) + 0.5  # `Config` rounds it down again
    return dict(
        block_size=settings.get("n_positions", 2048),
        vocab_size=settings.get("vocab_size", 50400),
        padding_multiple=1,
        n_layer=settings.get("n_layer", 28),
        n_embd=width,
        n_head=heads,
        rotary_percentage=min(rotary_size * heads / width, 1.0),
        intermediate_size=settings.get("n_inner"),
        activation=activation(settings.get("activation_function", "gelu_new")),
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        shared_attention_norm=True,
        bias=False,
        mlp_bias=True,
        lm_head_bias=True,
        tie_embeddings=settings.get("tie_word_embeddings", False),
    )


def _pairs_apart(config: "Config") -> tuple[int, np.ndarray]:
    """Reorder each head's rows, since GPT-J rotates neighbours and we rotate halves. No score changes."""
    rows = np.arange(config.n_embd).reshape(config.n_head, -1)
    size = config.rotary_size
    return rows.size, np.concatenate([rows[:, 0:size:2], rows[:, 1:size:2], rows[:, size:]], 1).ravel()


FAMILY = Family(
    read_config,
    {
        "transformer.wte": stored("wte"),
        "transformer.ln_f": stored("ln_f"),
        **in_blocks(
            "h.{}.",
            {
                "norm_1": "ln_1",
                "attn.qkv": stored(
                    SourceTensor("attn.q_proj", _pairs_apart), SourceTensor("attn.k_proj", _pairs_apart), "attn.v_proj"
                ),
                "attn.proj": "attn.out_proj",
                "mlp.fc": "mlp.fc_in",
                "mlp.proj": "mlp.fc_out",
            },
        ),
    },
    prefixes=("transformer.",),
    ignore_suffixes=(".attn.bias", ".masked_bias"),
)
