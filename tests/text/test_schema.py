"""What a schema lets through, judged by the `jsonschema` package, and the schemas that would harm the process."""

import json
import random

import jsonschema
import pytest

from litgen import LitgenError, Tokenizer
from litgen.text import grammar
from litgen.text.grammar import Grammars
from litgen.text.schema import json_rule
from litgen.validation import check_schema
from tests.support.schemas import random_answer, random_schema


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer(checkpoint())


@pytest.fixture
def start(tokenizer):
    grammars = Grammars(tokenizer, [tokenizer.eos_id])
    return lambda schema: grammars.new_matcher(f"start: {json_rule(check_schema(schema))}")


def accepts(guide, tokenizer, text):
    ended = False
    for token in tokenizer.encode(text):
        if ended or not guide.allowed[token]:
            return False
        ended = guide.advance(token)
    return ended or guide.allowed[tokenizer.eos_id]


def chain(length):
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def test_a_finished_answer_satisfies_its_schema(start, tokenizer, monkeypatch):
    monkeypatch.setattr(grammar, "_compiles_within", lambda *_: True)  # saves a process for each schema
    rng = random.Random(0)
    num_answers = 0
    for _ in range(400):
        schema = random_schema(rng, rng.randint(0, 2))
        try:
            guide = start(schema)
        except LitgenError:
            continue
        for _ in range(4):
            if (answer := random_answer(rng, guide.copy(), tokenizer)) is not None:
                jsonschema.Draft202012Validator(schema).validate(json.loads(answer))
                num_answers += 1
    assert num_answers > 700


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": {"type": "null"}}}, '{"b": 1}', r'{"\u0061": 1}'),
        ({"exclusiveMinimum": 2, "maximum": 2.75}, "2.5", "2"),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"exclusiveMaximum": 2}, "1.99", "2"),
        ({"maximum": 1.9999999999999998}, "1.5", "2"),
        ({"required": ["a"], "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        ({"const": "\x01"}, r'"\u0001"', '""'),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]", "[1]"),
        (chain(100), '{"a": {"a": {}}}', "{"),
    ],
)
def test_a_schema_is_enforced(start, tokenizer, schema, valid, invalid):
    assert accepts(start(schema), tokenizer, valid)
    assert not accepts(start(schema), tokenizer, invalid)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (chain(1200), "nested more than"),
        ({"items": {"patternProperties": {"^[ab]$": {}}, "minProperties": 2}}, "minProperties"),
        ({"pattern": "a?" * 20000}, "pattern"),
        ({"properties": {"a": {"const": "\x01"}}}, "control character"),
        ({"enum": [1.9999999999999998]}, "too many digits"),
        ('{"maximum": 1e999}', "finite"),
    ],
)
def test_a_schema_is_refused_by_name(start, schema, named):
    with pytest.raises(LitgenError, match=named):
        start(schema)


def test_a_huge_forced_text_is_not_spelt_out_in_one_step(start, tokenizer):
    guide = start({"type": "array", "minItems": 5000, "items": {"const": "a" * 20000}})
    assert not any(guide.advance(token) for token in tokenizer.encode('["aaa'))


@pytest.mark.parametrize("tag", ["", "<[257]>"])  # a tool call may open with a special token
def test_a_grammar_that_overflows_the_stack_is_an_error(tokenizer, tag):
    with pytest.raises(LitgenError, match="too deep"):
        Grammars(tokenizer, [tokenizer.eos_id]).new_matcher(f"start: {tag} call\ncall: %json {json.dumps(chain(1200))}")


def test_a_grammar_that_takes_too_long_is_an_error(start, monkeypatch):
    monkeypatch.setattr(grammar, "_QUICK_SECONDS", 0.001)
    monkeypatch.setattr(grammar, "_MAX_SECONDS", 0.001)
    with pytest.raises(LitgenError, match="seconds to compile"):
        start({"properties": {str(i): {} for i in range(3000)}})


def test_an_end_token_that_is_also_text_cannot_cut_an_answer_short(tokenizer):
    (comma,) = tokenizer.encode(",")
    guide = Grammars(tokenizer, [tokenizer.eos_id, comma]).new_matcher(f"start: {json_rule({'type': 'string'})}")
    guide.advance(*tokenizer.encode('"'))
    assert not guide.allowed[comma]
