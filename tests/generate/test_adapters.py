import copy
import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from litgen import GPT, LLM, LitgenError, SamplingParams, sequential
from litgen.cli.main import main
from litgen.ops.packed import Packed
from tests.support.adapters import PROJECTIONS, assert_follows, write_adapter
from tests.support.tiny import MODELS, SMALL, assert_close, edit_json, load, random_ids, theirs, write_tokenizer

BASE = SamplingParams(temperature=0, max_new_tokens=32, ignore_eos=True, logprobs=5)
ADAPTED = replace(BASE, adapter="a")
PROMPT = random_ids(40).tolist()
ENDS = ["embed_tokens", "lm_head"]


def check_both_ways(base, folder, expected, devices="cpu", **options):
    with LLM(base, devices=devices, adapters={"a": folder}, **options) as llm:
        assert_follows(llm.generate(PROMPT, ADAPTED)[0], expected)
    with LLM(base, devices=devices, merge_adapter=folder, **options) as llm:
        assert_follows(llm.generate(PROMPT, BASE)[0], expected)


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu,cpu"])
@pytest.mark.parametrize("rank", [8, 16, 32, 64])
def test_unmerged_merged_peft_and_pefts_merge_agree(checkpoint, tmp_path, rank, devices):
    draw = random.Random(f"{rank}{devices}")
    targets = draw.sample(PROJECTIONS + ENDS, draw.randint(2, 5))
    expected = write_adapter(tmp_path / "a", checkpoint(), r=rank, target_modules=targets)
    check_both_ways(checkpoint(), tmp_path / "a", expected, devices)
    copy.deepcopy(expected).merge_and_unload().save_pretrained(tmp_path / "merged")
    write_tokenizer(tmp_path / "merged")
    with LLM(tmp_path / "merged", devices=devices) as llm:
        assert_follows(llm.generate(PROMPT, BASE)[0], expected)


@pytest.mark.parametrize("name", MODELS)
def test_every_family(checkpoint, tmp_path, name):
    kinds = ("Linear", "Conv1D")
    modules = theirs(str(checkpoint(name))).named_modules()
    targets = [path for path, module in modules if type(module).__name__ in kinds and "lm_head" not in path]
    if "moe" in name:  # PEFT reads these names as the experts' too
        targets = [path for path in targets if not path.endswith(tuple(PROJECTIONS[4:]))]
    check_both_ways(checkpoint(name), tmp_path, write_adapter(tmp_path, checkpoint(name), target_modules=targets))


@pytest.mark.parametrize("base", ["llama", "llama-tied", "gemma3"])
@pytest.mark.parametrize(
    "settings",
    [
        dict(use_rslora=True, r=3),
        dict(
            rank_pattern={"k_proj": 2, r"layers\.1\..*": 5},
            alpha_pattern={"^model.layers.0.mlp.up_proj": 40, "proj": 1},
        ),
        dict(target_modules=ENDS),
        dict(target_modules=["embed_tokens", "v_proj"], layers_to_transform=None),
        dict(target_modules=["q_proj"], modules_to_save=["lm_head", "k_proj", "input_layernorm"]),
        dict(layers_to_transform=[1], modules_to_save=["embed_tokens"]),
    ],
    ids=range(6),
)
def test_settings(checkpoint, tmp_path, base, settings):
    check_both_ways(checkpoint(base), tmp_path, write_adapter(tmp_path, checkpoint(base), **settings))


def test_quantising_does_not_erase_an_adapter(checkpoint, tmp_path, simulated):
    expected, ids = write_adapter(tmp_path, checkpoint(), size=0.004), torch.tensor([PROMPT])
    base = load(checkpoint(), quantize="int4")
    ours = [module.weight for module in base.modules() if isinstance(getattr(module, "weight", None), Packed)]
    head, embedding, *blocks = (weight.rows(torch.arange(len(weight))) for weight in ours)
    unpacked = [
        embedding,
        *(part for rows in blocks for part in (rows.split([64, 32, 32]) if len(rows) == 128 else [rows])),
        head,
    ]
    matrices = [weight for name, weight in expected.named_parameters() if weight.dim() == 2 and "lora" not in name]
    for matrix, values in zip(matrices, unpacked, strict=True):
        matrix.copy_(values)
    assert (base(ids) - expected(ids).logits).abs().max() > 0.05
    with LLM(checkpoint(), devices="cpu", quantize="int4", adapters={"a": tmp_path}) as llm:
        assert_follows(llm.generate(PROMPT, replace(ADAPTED, max_new_tokens=8))[0], expected, 2e-3)
    merged = load(checkpoint(), quantize="int4", merge_adapter=tmp_path)
    assert_close(merged(ids), expected(ids).logits, 2e-3)
    assert_close(sequential(merged, "sim:0", 64, 2)(ids).cpu(), expected(ids).logits)
    assert torch.equal(sequential(merged, "cpu", 64, 1, checkpoint=checkpoint(), quantize="int4")(ids), base(ids))


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    settings = {"a": {}, "b": dict(r=4, target_modules=["v_proj", *ENDS]), "c": dict(modules_to_save=["lm_head"])}
    found = {name: tmp_path_factory.mktemp(name) for name in settings}
    for seed, name in enumerate(settings):
        write_adapter(found[name], checkpoint(), seed, **settings[name])
    return found


@pytest.fixture(scope="module")
def alone(checkpoint, folders):
    answers = {}
    for name in (None, *folders):
        with LLM(checkpoint(), devices="cpu", adapters={name: folders[name]} if name else {}) as llm, torch.no_grad():
            (answers[name],) = llm.generate(PROMPT, replace(BASE, adapter=name))
    assert len({tuple(answer.token_ids) for answer in answers.values()}) == 4
    return answers


def test_no_adapter_before_or_beside_changes_an_answer(checkpoint, folders, alone):
    with LLM(checkpoint(), devices="cpu,cpu", adapters=folders) as llm:
        for names in (["a"], [None], ["c", None, "a", "b", "a"]):
            results = llm.generate([PROMPT] * len(names), [replace(BASE, adapter=name) for name in names])
            assert results == [alone[name] for name in names]
        llm.model.transformer.h[0].register_forward_hook(lambda *_: None)
        assert llm.generate(PROMPT, replace(BASE, adapter="b")) == [alone["b"]]


def test_adding_and_removing_while_requests_run(checkpoint, folders, alone):
    model = load(checkpoint())
    names = list(dict(model.named_modules()))
    with LLM.from_model(model, checkpoint(), adapters={"a": folders["a"]}, speculate=False) as llm:
        (running,) = llm.start(PROMPT, ADAPTED)
        running.wait_for_tokens(3)
        llm.remove_adapter("a")
        with pytest.raises(LitgenError, match="no adapter 'a'"):
            llm.generate(PROMPT, ADAPTED)
        llm.add_adapter("a", folders["b"])
        assert [*llm.generate(PROMPT, ADAPTED), running.result()] == [alone["b"], alone["a"]]
        llm.generate([1], BASE)
        assert model.transformer.h[0].mlp.proj.adapters is None
        with pytest.raises(LitgenError, match="already"):
            llm.add_adapter("a", folders["c"])
    assert list(dict(model.named_modules())) == [name for name in names if "kv_cache" not in name]


def _rewrite(change):
    def edit(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        save_file(change(tensors), folder / "adapter_model.safetensors")

    return edit


def _setting(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_setting(use_dora=True), "use_dora"),
        (_setting(bias="all"), "bias"),
        (_setting(init_lora_weights="pissa"), "pissa"),
        (_setting(peft_type="IA3"), "IA3"),
        (_setting(next_years_variant={"on": 1}), "next_years_variant"),
        (_setting(r=4), "shape"),
        (_rewrite(lambda t: {name.replace("layers", "blocks"): value for name, value in t.items()}), "blocks.0.mlp"),
        (
            _rewrite(lambda t: {name: value for name, value in t.items() if ".2." not in name}),
            "no tensors for layers.2",
        ),
        (_rewrite(lambda t: {name: value for name, value in t.items() if "1.mlp.up_proj.lora_B" not in name}), "lacks"),
        (_rewrite(lambda t: {name: value / 0 for name, value in t.items()}), "not numbers"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "not a PEFT adapter"),
    ],
    ids=range(11),
)
def test_a_refused_adapter_leaves_the_engine_as_it_was(checkpoint, folders, alone, tmp_path, damage, message):
    write_adapter(tmp_path, checkpoint())
    damage(tmp_path)
    with LLM(checkpoint(), devices="cpu", adapters={"a": folders["a"]}) as llm:
        with pytest.raises(LitgenError, match=message):
            llm.add_adapter("bad", tmp_path)
        assert llm.adapters == ["a"] and llm.generate(PROMPT, ADAPTED) == [alone["a"]]


def test_an_adapter_for_another_base_is_refused(checkpoint, tmp_path):
    write_adapter(tmp_path, checkpoint())
    with pytest.raises(LitgenError, match="another base model"):
        LLM(checkpoint("llama-tied"), adapters={"a": tmp_path})
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(LitgenError, match="trained on HuggingFaceTB/SmolLM2-135M, not"):
        LLM(SMALL, adapters={"a": tmp_path})


def test_the_commands(checkpoint, folders, alone, tmp_path, capsys):
    def litgen(*arguments, status=0):
        assert main([arguments[0], str(checkpoint()), *map(str, arguments[1:])]) == status
        return capsys.readouterr()

    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"prompt": PROMPT, "adapter": n}) + "\n" for n in ("b", None))
    )
    (tmp_path / "run.yaml").write_text(f"temperature: 0\nmax_new_tokens: 32\nadapters:\n  b: {folders['b']}\n")
    job = (
        "batch",
        "--config",
        tmp_path / "run.yaml",
        "--ignore_eos",
        "--input",
        tmp_path / "in.jsonl",
        "--output",
        tmp_path / "o",
    )
    litgen(*job)
    rows = [json.loads(line)["token_ids"] for line in (tmp_path / "o").read_bytes().splitlines()]
    assert rows == [alone["b"].token_ids, alone[None].token_ids]
    assert "different adapters" in litgen(*job, "--adapters", f"b={folders['a']}", status=1).err

    plans = [
        json.loads(litgen("plan", "--json", *flags).out) for flags in ((), ("--adapters", f'{{a: "{folders["a"]}"}}'))
    ]
    with LLM(checkpoint(), adapters={"a": folders["a"]}) as llm:
        held = sum(buffer.nbytes for name, buffer in llm.model.named_buffers() if name.endswith((".down", ".up")))
    assert plans[1]["stages"][0]["weight_bytes"] - plans[0]["stages"][0]["weight_bytes"] == held


def test_a_merge_is_not_lost_or_rounded(checkpoint, tmp_path):
    base, ids = checkpoint("llama-tied"), torch.tensor([PROMPT])
    expected = write_adapter(tmp_path, base, target_modules=["q_proj", "lm_head"])(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        merged = load(base, merge_adapter=tmp_path)
    rebuilt = GPT(merged.config)
    rebuilt.load_state_dict(merged.state_dict())
    assert_close(rebuilt(ids), expected)
    assert sequential(merged, "cpu", 64, 1, checkpoint=base).is_tied
    with pytest.raises(RuntimeError, match="merged"):
        load(base, quantize="int8").load_state_dict(load(base, quantize="int8", merge_adapter=tmp_path).state_dict())
