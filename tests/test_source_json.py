"""A worker process reopens a source from its description."""

import json

from litgen.source import Source


def test_a_description_reopens_the_same_files_from_another_directory(tmp_path, monkeypatch):
    files = {
        "weights/model.tensors": "",
        "config/config.json": '{"from": "config"}',
        "config/generation_config.json": '{"from": "config"}',
        "adapter/adapter_config.json": "{}",
        "adapter/generation_config.json": '{"from": "adapter"}',
        "key": "k" * 32,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    source = Source("weights/model.tensors", model_config="config", key_file="key").with_adapter(Source("adapter"))

    monkeypatch.chdir(tmp_path / "config")
    reopened = Source.from_json(json.loads(json.dumps(source.to_json())))

    assert reopened.weight_files() == ["model.tensors"]
    assert reopened.settings("config.json") == {"from": "config"}
    assert reopened.settings("generation_config.json") == {"from": "adapter"}
    assert reopened.key == b"k" * 32
    inputs = ["weights/model.tensors", "config", "key", "adapter"]
    assert reopened.input_locations() == [str(tmp_path / name) for name in inputs]
