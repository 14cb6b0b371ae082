"""A few shapes by name, for tests, benchmarks and notebooks. A checkpoint brings its own config."""

from litgen.model.families import gpt2, llama
from litgen.model.families.family import ORIGINAL_MAX_POSITIONS, Settings


def _llama_3(rope_factor: float) -> Settings:
    scaling = {
        "rope_type": "llama3",
        ORIGINAL_MAX_POSITIONS: 8192,
        "factor": rope_factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    return dict(
        llama.ARCHITECTURE,
        block_size=131072,
        vocab_size=128256,
        n_query_groups=8,
        rope_base=500000,
        rope_scaling=scaling,
    )


PRESETS: dict[str, Settings] = {
    "pythia-14m": dict(block_size=2048, n_layer=6, n_embd=128, n_head=4, padding_multiple=128),
    "gpt2": dict(gpt2.ARCHITECTURE, block_size=1024, vocab_size=50257, n_layer=12, n_embd=768, n_head=12),
    "SmolLM2-135M": dict(
        llama.ARCHITECTURE,
        block_size=8192,
        vocab_size=49152,
        n_layer=30,
        n_embd=576,
        n_head=9,
        n_query_groups=3,
        intermediate_size=1536,
        rope_base=100000,
        tie_embeddings=True,
    ),
    "Llama-3.2-1B": dict(_llama_3(32.0), n_layer=16, n_embd=2048, intermediate_size=8192, tie_embeddings=True),
    "Llama-3.1-8B": dict(_llama_3(8.0), n_layer=32, n_embd=4096, intermediate_size=14336),
}
