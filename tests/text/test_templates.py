"""Chat templates beside transformers' `apply_chat_template`, on the real ones that trl ships."""

import json
from importlib.metadata import distribution
from pathlib import Path

import pytest
from pydantic import BaseModel
from transformers import AutoTokenizer

from litgen import LitgenError, Tokenizer
from litgen.text.template import continues_final_message
from litgen.text.tokenizer_saving import save_tokenizer
from tests.text.test_tokenizer_loading import byte_level, write_json

_TRL = Path(str(distribution("trl").locate_file("trl/chat_templates")))
REAL_TEMPLATES = sorted(path for path in _TRL.glob("*.jinja") if not path.stem.endswith("_training"))

ASK = {"role": "user", "content": "What do llamas eat?"}
AGAIN = {"role": "user", "content": "And alpacas?"}
CALLS = [{"id": "abcdefghi", "type": "function", "function": {"name": "feed", "arguments": {"hay": True}}}]
SCHEMA = {"type": "object", "properties": {"hay": {"type": "boolean", "description": "Dry"}}, "required": ["hay"]}
TOOLS = [{"type": "function", "function": {"name": "feed", "description": "Feed one.", "parameters": SCHEMA}}]
CONVERSATIONS = {
    "question": [ASK],
    "system": [{"role": "system", "content": "Answer briefly."}, ASK],
    "history": [ASK, {"role": "assistant", "content": "Grass.", "reasoning": "Hm.", "tool_calls": None}, AGAIN],
    "prefill": [ASK, {"role": "assistant", "content": "They eat "}],
    "tools": [
        ASK,
        {"role": "assistant", "content": None, "tool_calls": CALLS, "reasoning_content": "Hm."},
        {"role": "tool", "name": "feed", "tool_call_id": "abcdefghi", "content": "It was fed."},
    ],
}
EACH_TURN = "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}"
EACH_TURN += "{% if add_generation_prompt %}<assistant>{% endif %}"


@pytest.fixture
def text_folder(tmp_path):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path, tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
    return tmp_path


def prompt(tokenizer, messages, **variables):
    return tokenizer.decode(tokenizer.encode_chat(messages, **variables), skip_special_tokens=False)


def as_parts(message):
    if not message["content"]:
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def their_prompt(theirs, messages, **options):
    """Get transformers' prompt for strings or else for typed parts, if either has every text in it."""
    for form in (messages, list(map(as_parts, messages))):
        try:
            text = theirs.apply_chat_template(form, tokenize=False, **options)
        except Exception:
            continue
        if all((message["content"] or "").strip() in text for message in messages) and "'text':" not in text:
            return text
    return None


def test_trl_has_its_templates():
    assert len(REAL_TEMPLATES) > 100


@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
def test_a_real_template(text_folder, path):
    (text_folder / "chat_template.jinja").write_bytes(path.read_bytes())
    ours = Tokenizer(text_folder)
    theirs = AutoTokenizer.from_pretrained(text_folder)
    for name, messages in CONVERSATIONS.items():
        tools = TOOLS if name == "tools" else None
        prefill = name == "prefill"
        options = {"tools": tools, "continue_final_message": prefill, "add_generation_prompt": not prefill}
        expected = their_prompt(theirs, messages, **options)
        if expected is None:  # such as tools, in a template that has none
            assert name != "question"
            continue
        assert prompt(ours, messages, tools=tools) == expected, name
        ids = ours.encode_chat(list(map(as_parts, messages)), tools=tools)
        assert ids == theirs.encode(expected, add_special_tokens=False), name


def test_each_role_gets_the_form_that_the_template_reads(text_folder):
    template = "{{ messages[0].content + '|' }}{% for part in messages[1].content %}{{ part.text }}{% endfor %}"
    tokenizer = Tokenizer(text_folder, chat_template=template)
    assert prompt(tokenizer, CONVERSATIONS["system"]) == "Answer briefly.|What do llamas eat?"


def test_a_template_that_loses_the_question_is_an_error(text_folder):
    tokenizer = Tokenizer(text_folder, chat_template="{{ messages[0].content }}")
    with pytest.raises(LitgenError, match="leaves message 1, the user's last, out"):
        tokenizer.encode_chat(CONVERSATIONS["system"])


def test_text_parts_are_joined_by_a_newline(text_folder):
    parts = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34"}]
    tokenizer = Tokenizer(text_folder, chat_template=EACH_TURN)
    assert prompt(tokenizer, [{"role": "user", "content": parts}]) == "<user>Add 12\n34;<assistant>"


def test_empty_fields_are_dropped_and_objects_become_data(text_folder):
    class Reply(BaseModel):
        role: str = "assistant"
        content: str | None = None
        tool_calls: list[str] = []
        thinking: str = "Hm."

    tokenizer = Tokenizer(text_folder, chat_template="{{ messages[1] | tojson }}")
    seen = json.loads(prompt(tokenizer, [ASK, Reply(), AGAIN]))
    assert seen == {"role": "assistant", "thinking": "Hm.", "reasoning_content": "Hm."}
    with pytest.raises(LitgenError, match="only JSON data"):
        tokenizer.encode_chat([ASK], file=text_folder)


def test_a_template_that_needs_content_beside_a_call_gets_empty_text(text_folder):
    tokenizer = Tokenizer(text_folder, chat_template="{% for m in messages %}{{ m.content + ';' }}{% endfor %}")
    assert prompt(tokenizer, CONVERSATIONS["tools"]) == "What do llamas eat?;;It was fed.;"


def test_deepseeks_template_gets_a_calls_arguments_as_text(text_folder):
    tokenizer = Tokenizer(text_folder, chat_template=_TRL / "deepseekv3.jinja")
    assert '```json\n{"hay": true}\n```' in prompt(tokenizer, CONVERSATIONS["tools"], tools=TOOLS)


def test_which_final_messages_are_continued(text_folder):
    tokenizer = Tokenizer(text_folder, chat_template=EACH_TURN)
    prefill = CONVERSATIONS["prefill"]
    assert continues_final_message(prefill)
    assert prompt(tokenizer, prefill).endswith("<assistant>They eat ")
    assert prompt(tokenizer, prefill, continue_final_message=False).endswith("They eat ;<assistant>")
    for whole_turn in (prefill[1:], [ASK, prefill[1] | {"tool_calls": CALLS}]):
        assert not continues_final_message(whole_turn)
        assert prompt(tokenizer, whole_turn).endswith("They eat ;<assistant>")


@pytest.mark.parametrize(
    "template",
    [
        "{% set ns = namespace(_private=1) %}",
        "{% set ns = namespace() %}{% set ns._private = 1 %}",
        "{{ dict.update(messages[0], role='system') }}",
    ],
)
def test_globals_are_narrowed(text_folder, template):
    with pytest.raises(Exception, match=r"underscore|update"):
        AutoTokenizer.from_pretrained(text_folder).apply_chat_template([ASK], chat_template=template)
    with pytest.raises(LitgenError, match=r"underscore|update"):
        Tokenizer(text_folder, chat_template=template).encode_chat([ASK])


@pytest.mark.parametrize("stored", ["files", "list", "mapping"])
def test_named_templates_are_chosen_and_saved(text_folder, stored):
    named = {name: f"{name}:{EACH_TURN}" for name in ("default", "tool_use", "rag")}
    if stored == "files":
        writer = AutoTokenizer.from_pretrained(text_folder, chat_template=named)
        writer.save_pretrained(text_folder)
        assert (text_folder / "additional_chat_templates" / "rag.jinja").exists()
    elif stored == "list":
        listed = [{"name": name, "template": text} for name, text in named.items()]
        write_json(text_folder, tokenizer_config={"chat_template": listed})
    else:
        write_json(text_folder, tokenizer_config={"chat_template": named})
    theirs = AutoTokenizer.from_pretrained(text_folder)
    saved = text_folder / "saved"
    saved.mkdir()
    save_tokenizer(Tokenizer(text_folder), saved)
    for folder in (text_folder, saved):
        for name, tools in ((None, None), (None, TOOLS), ("rag", None)):
            expected = their_prompt(theirs, [ASK], tools=tools, chat_template=name, add_generation_prompt=True)
            assert prompt(Tokenizer(folder, chat_template=name), [ASK], tools=tools) == expected


def test_a_processors_template_is_the_last_resort(text_folder):
    write_json(text_folder, chat_template={"chat_template": f"processor:{EACH_TURN}"})
    assert prompt(Tokenizer(text_folder), [ASK]).startswith("processor:")
    write_json(text_folder, tokenizer_config={"chat_template": EACH_TURN})
    assert prompt(Tokenizer(text_folder), [ASK]).startswith("<user>")


def test_named_templates_with_no_default_are_listed(text_folder):
    write_json(text_folder, tokenizer_config={"chat_template": {"rag": EACH_TURN}})
    with pytest.raises(LitgenError, match="one of rag"):
        Tokenizer(text_folder).encode_chat([ASK])
