"""Dummy spaces and offsets through every entry point, with a tokenizer of Llama 2's kind."""

import json

import pytest
import tokenizers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, pre_tokenizers, processors

from litgen import LLM, SamplingParams
from litgen.cli.main import main
from tests.support.serving import serving
from tests.support.tiny import write_checkpoint

QUESTION = [{"role": "user", "content": "Hi"}]
BEGUN = [*QUESTION, {"role": "assistant", "content": "Eat"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model that always says " hay"."""
    folder = write_checkpoint(tmp_path_factory.mktemp("hay"), "llama")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"].zero_()
    save_file(weights, folder / "model.safetensors")
    pieces = ["▁hay", "▁Eat", "<unk>", "<s>"]
    tokenizer = tokenizers.Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    tokenizer.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as server:
        yield server.client


def test_only_a_new_message_loses_its_dummy_space(model):
    params = SamplingParams(temperature=0, max_new_tokens=2)
    with LLM(model) as llm:
        assert [result.text for result in llm.chat([QUESTION, BEGUN], params)] == ["hay hay", " hay hay"]
        assert "".join(llm.stream(QUESTION, params)) == llm.start(QUESTION, params)[0].result().text == "hay hay"
        assert llm.generate("Eat", params)[0].text == " hay hay"


def test_the_commands_drop_the_dummy_space(model, tmp_path, capsys):
    flags = [str(model), "--temperature=0", "--max_new_tokens=2"]
    main(["generate_sequentially", *flags, "--prompt=Hi", "--json"])
    assert json.loads(capsys.readouterr().out)["text"] == "hay hay"
    rows = tmp_path / "rows.jsonl"
    rows.write_text("\n".join(map(json.dumps, [{"messages": QUESTION}, {"prompt": "Eat"}])))
    main(["batch", *flags, f"--input={rows}", f"--output={tmp_path / 'out.jsonl'}"])
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["hay hay", " hay hay"]


@pytest.mark.parametrize(("messages", "expected"), [(QUESTION, "hay hay"), (BEGUN, " hay hay")])
def test_the_server_drops_the_dummy_space(client, messages, expected):
    name = client.models.list().data[0].id
    answer = client.chat.completions.create(model=name, messages=messages, temperature=0, max_tokens=2)
    assert answer.choices[0].message.content == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "offsets"),
    [
        (dict(prompt="Eat hay", echo=True), "Eat hay hay hay hay", [0, 0, 3, 7, 11, 15]),
        (dict(prompt=[3, 1], echo=True), "<s> Eat hay hay hay", [0, 3, 7, 11, 15]),
        (dict(prompt="Eat", stop="ay hay hay"), " h", [0, 2, 2]),
    ],
)
def test_offsets_point_into_the_text(client, fields, text, offsets, stream):
    name = client.models.list().data[0].id
    answer = client.completions.create(model=name, temperature=0, max_tokens=3, logprobs=0, stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join(choice.text for choice in choices) == text
    assert [offset for choice in choices for offset in choice.logprobs.text_offset] == offsets
