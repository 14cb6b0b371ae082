import pytest

from litgen import LLM, LitgenError, SamplingParams, Tokenizer
from litgen.serve.output_parser import ToolAndReasoningParser
from litgen.serve.parsing import parse_chat
from litgen.serve.protocol import ChatCompletionRequest
from litgen.serve.tools import Tools
from tests.support.tiny import TEMPLATE

CALL = '<tool_call>\n{"name": "feed", "arguments": {"hay": 2}}\n</tool_call>'
ANY_TOOLS = Tools(definitions=[], required=[], parallel=True)


def parsed(body, llm):
    return parse_chat(ChatCompletionRequest.from_json(body), llm, "model")


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        (" a < b <think> <tool", False, ("", " a < b <think> <tool", 0)),
        ("\n<think>Hm.</think>\n\nYes.", False, ("Hm.", "Yes.", 0)),
        (f"Hm.</think>\n\nSo:{CALL}\n{CALL}", True, ("Hm.", "So:", 2)),
        ("<tool_call>{broken</tool_call>", False, ("", "<tool_call>{broken</tool_call>", 0)),
        (CALL[:20], False, ("", CALL[:20], 0)),
    ],
)
def test_text_is_sorted_alike_however_it_comes(text, thinking, expected, size):
    parser = ToolAndReasoningParser(ANY_TOOLS, starts_thinking=thinking)
    added = [
        parser.feed(text[i : i + size], is_last=i + size >= len(text)).to_json() for i in range(0, len(text), size)
    ]
    thought, content = ("".join(part.get(name, "") for part in added) for name in ("reasoning_content", "content"))
    calls = [call["function"] for part in added for call in part.get("tool_calls", ())]
    assert (thought, content, calls) == (*expected[:2], [{"name": "feed", "arguments": '{"hay": 2}'}] * expected[2])


def test_a_schema_lets_an_opened_thought_finish_first(checkpoint):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    with LLM(checkpoint(), chat_template=TEMPLATE + "<think>\n") as llm:
        request = parsed({"messages": [{"role": "user", "content": "Hi"}], "response_format": wanted}, llm)
        guide = llm.grammars.new_matcher(request.grammar)
        ended = [guide.advance(token) for token in llm.tokenizer.encode("Any words.</think>\n\n7")]
        assert request.starts_thinking and ended[-1] and not any(ended[:-1])
        assert llm.generate("Hi", SamplingParams(json_schema='{"const": [1, "é"]}'))[0].text == '[1, "é"]'


def test_a_closing_tag_in_an_argument_is_text():
    parser = ToolAndReasoningParser(ANY_TOOLS, starts_thinking=False)
    text = CALL.replace("2", r'"a \"</tool_call>"')
    added = [parser.feed(letter, is_last=False).to_json() for letter in text]
    assert [part["tool_calls"][0]["function"]["arguments"] for part in added if part] == [
        r'{"hay": "a \"</tool_call>"}'
    ]


def test_only_templates_whose_calls_are_json_take_tools(checkpoint):
    tools = [{"type": "function", "function": {"name": "feed", "parameters": '{"type": "object"}'}}]
    json_calls, xml_calls = (
        Tokenizer(checkpoint(), chat_template="{{ call.arguments }}" + text)
        for text in (CALL, '<tool_call>{{ name }}<arg_key>{"name"}</arg_key></tool_call>')
    )
    assert Tools.from_request(ChatCompletionRequest(tools=tools, tool_choice="required"), json_calls).required[0][
        "parameters"
    ] == {"type": "object"}
    with pytest.raises(LitgenError, match="JSON convention"):
        Tools.from_request(ChatCompletionRequest(tools=tools), xml_calls)


def test_a_schema_lets_a_request_ask_for_thought(checkpoint):
    body = {"messages": [{"role": "user", "content": "Hi"}], "response_format": {"type": "json_object"}}
    with LLM(checkpoint(), chat_template=TEMPLATE + "{% if enable_thinking %}{% endif %}") as llm:
        grammar = parsed(body | {"chat_template_kwargs": {"enable_thinking": True}}, llm).grammar
        for text in ("<think>Hm.</think>\n\n{}", "{}"):
            guide = llm.grammars.new_matcher(grammar)
            assert [guide.advance(token) for token in llm.tokenizer.encode(text)][-1]


def test_tools_take_the_template_named_tool_use(folder):
    (folder / "additional_chat_templates").mkdir()
    shown = '<tool_call>{"name": "{{ tools[0].function.name }}"}</tool_call>'
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(shown + TEMPLATE)
    question = {"role": "user", "content": "Hi"}
    messages = [question, {"role": "assistant", "content": None, "tool_calls": []}, question]
    with LLM(folder) as llm:
        request = parsed({"messages": messages, "tools": [{"type": "function", "function": {"name": "feed"}}]}, llm)
        prompt = llm.tokenizer.decode(request.prompts[0])
    assert prompt.startswith('<tool_call>{"name": "feed"}')
    assert "None" not in prompt
