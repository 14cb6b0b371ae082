"""Checks of the GPU path that need no test libraries. `make gpu-check` runs them on real cards; pytest, on doubles."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch
import yaml

from litgen import GPT, LLM, Config, SamplingParams
from litgen.checkpoints.ggml_types import GGML_TYPES
from litgen.generate.bench import write_number_tokenizer
from litgen.generate.sequentially import chunk_sizes
from litgen.ops import reference
from litgen.ops.backend import Gate, Projection, RouterConfig
from litgen.ops.cuda import adapters, matmul, mixture, packed, recurrent, rowwise, tiles
from litgen.ops.cuda.routing import route
from litgen.ops.lora import LoRAWeights, StackedLoRA
from litgen.ops.packed import Packed
from tests.support.attention_kernels import latent_attention, paged_attention
from tests.support.latent import ROUTERS, latent_case, routed_case
from tests.support.packing import ORDER_PER_EXPERT, PACKINGS, experts_case, packed_case, random_packed
from tests.support.paging import assert_nan_is_causal, attention_case, recurrence_case

# Of the largest value: four roundings of the dtype, and float32's error in sums.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ATTENTION_CASES = [
    # heads, KV heads, head size, rotary pairs, (cached, new) for each sequence, window, slopes
    (1, 1, 8, 0, [(0, 1)], 0, False),
    (9, 3, 64, 32, [(200, 1), (31, 2), (0, 3)], 0, False),
    (7, 1, 80, 10, [(40, 23), (64, 1)], 0, True),
    (4, 4, 34, 17, [(100, 20), (7, 2)], 8, False),
    (20, 1, 16, 8, [(170, 2)], 70, True),
    (2, 1, 256, 64, [(33, 3)], 0, False),
]


def close(found, expected, dtype):
    expected = expected.float().cpu()
    bound = TOLERANCE[dtype] * expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(found.float().cpu(), expected, atol=bound, rtol=0, equal_nan=True)


def _noise(device, dtype):
    return lambda *shape: torch.randn(shape).to(device, dtype)


def check_rowwise(device, dtype):
    noise = _noise(device, dtype)
    table = noise(9, 1100)
    ids = torch.tensor([[8, -1, 3]], device=device)
    assert torch.equal(rowwise.embedding(table, ids), table[ids.clamp(min=0)])
    for width, centre in ((33, True), (1100, False)):
        x, y, total = (noise(2, 3, width) + 1 for _ in range(3))
        norming = (noise(width), noise(width) if centre else None, 1e-2, centre, float(centre))
        fused = rowwise.add_and_norm(x, y, total, *norming)
        assert torch.equal(total, x + y) and torch.equal(fused, rowwise.add_and_norm(total, None, None, *norming))
        close(fused, reference.norm(total.float(), *norming), dtype)
    x = noise(2, 11 * 24)
    norming = (noise(24), noise(24), 7, 2, 1e-2, 1.0)
    for norm_values in (False, True):
        close(rowwise.qk_norm(x, *norming, norm_values), reference.qk_norm(x.float(), *norming, norm_values), dtype)
    for kind in reference.ACTIVATIONS:
        x = noise(2, 1100) * 4
        for times in (None, noise(2, 1100)):
            close(rowwise.activate(x, kind, times), reference.activate(x.float(), kind, times), dtype)


def _heights(x):
    """The heights of the tiles that this card uses for this dtype."""
    return sorted({tiles.height_for(x, rows) for rows in (1, 64)})


def check_product(device, dtype):
    noise = _noise(device, dtype)
    for rows, outputs, inputs in ((1, 1, 1), (1, 50, 300), (5, 33, 512), (16, 4100, 40), (70, 20, 130)):
        x = noise(rows, inputs)
        weight = noise(outputs, inputs)
        bias = noise(outputs) if rows > 1 else None
        found = matmul.gemm(x, Projection(weight, bias), None, tiles.height_for(x, rows))
        close(found, x.double() @ weight.double().T + (0 if bias is None else bias), dtype)


def check_packed(device, dtype):
    """The first matrix has its inputs split among programs. The others have a ragged last group."""
    noise = _noise(device, dtype)
    for quant_config, inputs in [(PACKINGS[0], 1024), *((each, 300) for each in PACKINGS)]:
        weight, values = packed_case(quant_config, 21, inputs, dtype, device)
        x = noise(3, inputs)
        bias = noise(21)
        expected = x.cpu().double() @ values.T + bias.cpu()
        close(packed.dequant_gemm(x, weight, bias), expected, dtype)
        for height in _heights(x):
            close(matmul.gemm(x, Projection(weight, bias), None, height), expected, dtype)
        if not quant_config.desc_act:
            close(packed.embedding(weight, torch.tensor([[20, -1]], device=device)), values[[20, 0]][None], dtype)


def check_ggml_types(device, dtype):
    """Each is looked up and multiplied. Those with small groups have a ragged last tile."""
    noise = _noise(device, dtype)
    for name, ggml_type in GGML_TYPES.items():
        inputs = 512 if ggml_type.quant_config.group > 32 else 352
        weight = random_packed(ggml_type.quant_config, 21, inputs, dtype, device)
        values = weight.dequantise().cpu().double()
        try:
            close(packed.embedding(weight, torch.arange(5, 21, device=device)), values[5:], dtype)
            x = noise(3, inputs)
            close(matmul.gemm(x, Projection(weight), None, tiles.height_for(x, 16)), x.cpu().double() @ values.T, dtype)
        except AssertionError as error:
            raise AssertionError(name) from error


def check_fused_linear(device, dtype):
    noise = _noise(device, dtype)
    x = noise(4, 1024) / 8
    lora_ids = torch.tensor([3, 0, 1, 2], device=device).int()

    def layer(quant_config):
        """Return a projection with a bias and two adapters, and its output."""
        if quant_config is None:
            weight = noise(20, 1024) / 4
            values = weight.cpu().double()
        else:
            weight, values = packed_case(quant_config, 20, 1024, dtype, device)
        bias = noise(20)
        updates = {slot: LoRAWeights(noise(rank, 1024) / 4, noise(rank, 20) / 2) for slot, rank in ((1, 3), (3, 21))}
        out = x.cpu().double() @ values.T + bias.cpu()
        for row, slot in ((0, 3), (2, 1)):
            out[row] += (updates[slot].down.double() @ x[row].double() @ updates[slot].up.double()).cpu()
        return Projection(weight, bias, StackedLoRA(updates, 4, x, is_embedding=False), lora_ids), out

    for quant_config in (None, PACKINGS[0]):
        gate, gate_out = layer(quant_config)
        up, up_out = layer(quant_config)
        for height in _heights(x) if x.itemsize == 2 else [tiles.ONE_ROW]:
            close(matmul.gemm(x, up, None, height), up_out, dtype)
            close(
                matmul.gemm(x, up, Gate(gate, "silu"), height), reference.ACTIVATIONS["silu"](gate_out) * up_out, dtype
            )


def check_routing(device, dtype):
    """A tie goes to the lower expert, and a token whose logits are not numbers takes no other token's place."""
    logits = torch.randint(4, (40, 6)).to(dtype)
    logits[7] = torch.nan
    logits[9, 1:] = -torch.inf
    counts, pairs, expert_ids, weights, _ = (
        part.cpu() for part in route(logits.to(device), RouterConfig(2, True, "silu"))
    )
    expected_ids = logits.float().nan_to_num().argsort(descending=True, stable=True)[:, :2]
    assert expert_ids.tolist() == expected_ids.tolist()
    close(weights, logits.float().softmax(-1).gather(1, expected_ids), torch.float32)
    for expert in range(6):
        assert pairs[expert, : counts[expert]].tolist() == (expected_ids.flatten() == expert).nonzero()[:, 0].tolist()


def _experts_in_float32(x, logits, fc_1, fc_2, proj, *options):
    """The reference's result, without the roundings that it makes in a 16-bit dtype."""
    matrices = (fc_1, fc_2, proj)
    matrices = [matrix.dequantise() if isinstance(matrix, Packed) else matrix.float() for matrix in matrices]
    return reference.fused_moe(x.float(), logits, *matrices, *options)


def check_experts(device, dtype):
    cases = ((None, 1, 1), (None, 50, 16), (PACKINGS[0], 50, 64), (PACKINGS[1], 2, 1), (ORDER_PER_EXPERT, 3, 16))
    for quant_config, rows, rows_per_expert in cases:
        arguments = experts_case(quant_config, rows, dtype, device)
        height = tiles.height_for(arguments[0], rows_per_expert)
        close(mixture.fused_moe(*arguments, height=height), _experts_in_float32(*arguments), dtype)


def check_routers(device, dtype):
    for name in ROUTERS:
        arguments = routed_case(name, 3, dtype, device)
        found = mixture.fused_moe(*arguments, height=tiles.height_for(arguments[0], 16))
        close(found, _experts_in_float32(*arguments), dtype)


def check_grouped_routing(device, dtype):
    """Many tokens choose as the reference's do. One whose logits are not numbers still makes its pairs."""
    _, logits, *_, router, vectors = routed_case("grouped", 40, dtype, device)
    logits[7] = torch.nan
    logits[9, 3] = torch.nan
    routing = route(logits, router, vectors)
    expert_ids, weights = reference.route(logits, router, vectors)
    is_finite = logits.isfinite().all(1)
    assert routing.counts.sum() == routing.weights.numel()
    assert torch.equal(routing.expert_ids[is_finite].long(), expert_ids[is_finite])
    close(routing.scaled_weights, weights, torch.float32)


def check_grouped_experts(device, dtype):
    arguments = experts_case(None, 50, dtype, device)
    close(mixture.grouped_moe(*arguments), _experts_in_float32(*arguments), dtype)


def check_adapters(device, dtype):
    noise = _noise(device, dtype)
    ids = torch.tensor([3, 0, 1099, 7], device=device)
    lora_ids = torch.tensor([3, 0, 1, 2], device=device).int()
    updates = {1: LoRAWeights(noise(3, 1100), noise(3, 300)), 3: LoRAWeights(noise(21, 1100), noise(21, 300))}
    for x in (noise(4, 1100) / 30, ids):
        stacked = StackedLoRA(updates, 4, noise(0), is_embedding=x is ids)
        out = noise(4, 300)
        expected = out.double()
        for row, slot in ((0, 3), (2, 1)):
            down, up = (factor.double() for factor in updates[slot])
            expected[row] += (down[:, ids[row]] if x is ids else down @ x[row].double()) @ up
        for height in _heights(out):
            close(adapters.add_lora(out, x, stacked, lora_ids, height), expected, dtype)
        close(adapters.add_lora(out, x, stacked, None, height)[2], expected[2], dtype)


def check_recurrence(device, dtype):
    for found, expected in zip(
        recurrence_case(recurrent.gated_delta_rule, dtype, device),
        recurrence_case(reference.gated_delta_rule),
        strict=True,
    ):
        close(found, expected, dtype)


def check_attention(device, dtype, cases=ATTENTION_CASES):
    for shape in cases:
        case = attention_case(*shape)
        expected, expected_pool = case.run(reference.attention)
        for splits in (0, 1, 3):
            out, pool = case.run(paged_attention(splits), dtype, device)
            for found, wanted in zip((out, *pool), (expected, *expected_pool), strict=True):
                close(found, wanted, dtype)


def check_sinks(device, dtype):
    case = attention_case(4, 2, 16, 8, [(100, 3), (0, 2)], 70)
    sinks = torch.tensor([3.0, -torch.inf, 0.5, 60.0])
    expected, _ = case.run(lambda *arguments: reference.attention(*arguments, sinks))
    for splits in (0, 3):
        close(case.run(paged_attention(splits, sinks.to(device, dtype)), dtype, device)[0], expected, dtype)


def check_latent_attention(device, dtype):
    cases = [
        latent_case(20, 40, 12, 8, 24, [(70, 1), (31, 2)]),
        latent_case(3, 32, 16, 20, 8, [(0, 5), (40, 1)], interleaved=False),
    ]
    for case in cases:
        expected, expected_pool = case.run(reference.latent_attention)
        for splits in (0, 2):
            out, pool = case.run(latent_attention(splits), dtype, device)
            for found, wanted in zip((out, *pool), (expected, *expected_pool), strict=True):
                close(found, wanted, dtype)
    clean = out
    case.inputs[2][3, 5] = torch.nan  # a latent reaches its own token and its sequence's later ones alone
    out, _ = case.run(latent_attention(2), dtype, device)
    assert out[3:5].isnan().all() and torch.equal(out[[0, 1, 2, 5, 6]], clean[[0, 1, 2, 5, 6]])


def check_nan_in_attention(device, dtype):
    def attend(case):
        return case.run(paged_attention(0), dtype, device)[0]

    assert_nan_is_causal(attend)
    case = attention_case(1, 1, 8, 0, [(0, 3)])
    case.qkv[:, 0] = torch.inf
    case.qkv[:, 8] = -1  # so every score is -inf
    assert attend(case)[:3].isnan().all()


# A recurrent block, a sliding one with experts and a full one, with most of the other choices.
MIXED = dict(
    block_kinds=["recurrent", "sliding", "full"], sliding_window_size=8, rope_local_base_freq=100, norm_qk=True,
    attention_gate=True, scale_embeddings=True, n_expert=3, n_expert_per_token=2, shared_expert_size=8,
    dense_blocks=[0, 2], recurrent_key_heads=1, recurrent_value_heads=1, recurrent_key_size=8, recurrent_value_size=8,
)  # fmt: skip
_EXPERTS = dict(n_expert=4, n_expert_per_token=2)
# The other choices, roughly as DeepSeek, gpt-oss and Gemma 4 combine them.
BLOCK_OPTIONS = {
    "mixed": MIXED,
    "latent": dict(
        kv_lora_rank=16, q_lora_rank=16, head_size=24, qk_rope_head_dim=8, v_head_dim=12, rope_interleave=True,
        router_scoring="sigmoid", n_expert_groups=2, routed_scaling_factor=2.5, dense_blocks=[0, 2], **_EXPERTS,
    ),
    "sinks": dict(
        attention_sinks=True, block_kinds=["sliding", "full", "full"], sliding_window_size=8, swiglu_limit=0.8,
        bias=True, router_bias=True, query_scale_beta=0.1, query_scale_period=16, dense_blocks=[0, 2], **_EXPERTS,
    ),
    "shared KV": dict(
        norm_qk=True, norm_v=True, n_shared_kv_blocks=1, per_layer_embedding_size=8, scale_block_output=True,
        full_head_size=32, final_logit_softcapping=3.0,
    ),
}  # fmt: skip


def write_model(folder, **changes):
    shape = dict(n_layer=3, n_embd=32, n_head=2, n_query_groups=1, intermediate_size=24, vocab_size=32, block_size=128)
    config = Config.from_name("Llama-3.2-1B", **shape, **changes, tie_embeddings=False)
    generator = torch.Generator().manual_seed(0)
    state = GPT(config).state_dict()
    state = {name: torch.randn(t.shape, generator=generator) * 0.25 + (t.dim() == 1) for name, t in state.items()}
    Path(folder, "model_config.yaml").write_text(yaml.dump(asdict(config)))
    torch.save(state, Path(folder, "lit_model.pth"))
    write_number_tokenizer(folder, config.vocab_size)


def generate(devices, new_tokens=7, changes=None, **options):
    """A prompt that crosses a page, beside short ones that end at other times; then the same again, penalised."""
    params = SamplingParams(temperature=0, max_new_tokens=new_tokens, logprobs=0)
    prompts = [[token % 31 for token in range(0, 35 * 7, 7)], [3], [4, 5]]
    each = [params, replace(params, temperature=1.0, top_k=5, seed=1), replace(params, max_new_tokens=2)]
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, **changes or {})
        options["split"] = chunk_sizes(3, len(devices))
        with LLM(folder, devices=devices, **options) as llm:
            return llm.generate(prompts, each) + llm.generate(prompts[0], replace(each[2], repetition_penalty=1.5))


def same_answers(found, expected):
    assert [result.token_ids for result in found] == [result.token_ids for result in expected], "the tokens differ"
    scores = ([entry for result in results for entry in result.logprobs] for results in (found, expected))
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
