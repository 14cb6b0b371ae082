"""The chunked delta rule, against the reference and against transformers' recurrence."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_next import modeling_qwen3_next

from litgen.ops import reference
from litgen.ops.batch import GatedDeltaSpec
from litgen.ops.cuda import chunked_delta, mixers, recurrent
from tests.support.gpu_checks import close
from tests.support.paging import DEVICE, record_launches, recurrent_step

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")
SPEC = GatedDeltaSpec(num_key_heads=1, num_value_heads=2, key_size=12, value_size=20, conv_kernel_size=4)
CHUNKED = ["_convolve_chunk", "_prepare_chunk", "_scan_chunks"]
TOKEN_BY_TOKEN = ["_convolve", "_delta_rule"]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    return record_launches(monkeypatch)


def assert_agrees(case):
    found = case.run(recurrent.gated_delta_rule, device=DEVICE)
    for ours, expected in zip(found, case.run(reference.gated_delta_rule), strict=True):
        close(ours, expected, torch.float32)


@pytest.mark.parametrize("snapshots", [[], [0, 1, 2], [31, 32, 63], [5, 40, 68]])
def test_a_prompt_writes_its_state_at_any_row_and_over_the_one_that_it_read(snapshots, launches):
    writes = {row: slot for slot, row in enumerate(snapshots, 1)}
    assert_agrees(recurrent_step(SPEC, [(range(7, 77), 0, {**writes, 69: 0})]))
    assert launches == CHUNKED


def test_prompts_beside_short_sequences_and_one_with_a_hole(launches):
    with_hole = [*range(33), -1, 33]
    sequences = [([9], 0, {0: 0}), (range(33), -1, {32: 1}), (with_hole, -1, {34: 2}), (range(2, 36), 3, {33: 4})]
    assert_agrees(recurrent_step(SPEC, sequences))
    assert launches == CHUNKED + TOKEN_BY_TOKEN


def test_a_decay_that_forgets_everything_costs_later_tokens_no_digits():
    case = recurrent_step(SPEC, [(range(40), -1, {39: 0})])
    case.inputs[1][3] = 1e6
    assert_agrees(case)


def test_a_repeated_token_that_never_decays():
    """Its matrix is all ones below the diagonal, on which an inverse by a power series loses every digit."""
    case = recurrent_step(SPEC, [(range(40), -1, {39: 0})])
    qkv, a, b = case.inputs
    qkv[:] = qkv[0].clone()
    a.fill_(-20)
    b.fill_(10)
    assert_agrees(case)


def test_a_prompt_gives_what_transformers_does():
    case = recurrent_step(SPEC, [(range(70), -1, {69: 0})])
    out, _, states = case.run(recurrent.gated_delta_rule, device=DEVICE)

    qkv, a, b = (tensor[None, :70] for tensor in case.inputs)
    conv, a_log, dt_bias = case.weights
    convolved = F.silu(F.conv1d(F.pad(qkv.mT, (3, 0)), conv.T[:, None], groups=SPEC.channels)).mT
    query, key, value = convolved.split([12, 12, 40], -1)
    expected, state = inspect.unwrap(modeling_qwen3_next.torch_recurrent_gated_delta_rule)(
        query[:, :, None].expand(-1, -1, 2, -1),
        key[:, :, None].expand(-1, -1, 2, -1),
        value.unflatten(-1, (2, 20)),
        g=-a_log.exp() * F.softplus(a + dt_bias),
        beta=b.sigmoid(),
        initial_state=None,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    close(out[:70], expected[0].flatten(1), torch.float32)
    close(states[0], state[0], torch.float32)


@pytest.mark.parametrize(("tensor", "column"), [(0, 12), (0, 24), (1, 0), (2, 0)], ids=["key", "value", "a", "b"])
def test_a_nan_spoils_no_earlier_token_or_snapshot(tensor, column):
    case = recurrent_step(SPEC, [(range(40), -1, {3: 0, 39: 1})])
    clean, _, clean_states = case.run(recurrent.gated_delta_rule, device=DEVICE)
    case.inputs[tensor][10, column] = torch.nan
    out, _, states = case.run(recurrent.gated_delta_rule, device=DEVICE)
    assert torch.equal(out[:10], clean[:10])
    assert torch.equal(states[0], clean_states[0])
    assert out[10:40].isnan().any(-1).all()
    assert states[1].isnan().any()


def test_chunks_that_fail_their_check_leave_prompts_to_go_token_by_token(monkeypatch, launches):
    monkeypatch.setattr(chunked_delta, "delta_rule", lambda *_: None)
    case = recurrent_step(SPEC, [(range(33), -1, {32: 0})])
    with pytest.warns(UserWarning, match="chunked recurrence"):
        out, *_ = case.run(mixers.gated_delta_rule, device=DEVICE)
    assert launches[-2:] == TOKEN_BY_TOKEN
    close(out, case.run(reference.gated_delta_rule)[0], torch.float32)
