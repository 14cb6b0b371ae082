"""Random JSON schemas, and random answers that a grammar allows."""

import numpy as np

NAMES = ["a", "b", "ab", "é", "/", "\n", '"', ""]
VALUES = [None, True, 0, 1, 1.0, -2.5, "a", "", "é\n", [], [1], {}, {"a": 1}]
BOUNDS = [-10, -1.75, -1.5, -1, -0.25, 0, 0.05, 0.5, 1, 2, 2.5, 2.75, 10, 99, 100.5]
PATTERNS = ["^[ab]$", "^a", "b$", "a|b", "^a+b?$", r"^\d{2}$", "^.$", "^[^a]$", r"^\S$", "^(a|bb)*$"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1) if depth else rng.choice([{"type": "null"}, {"type": "boolean"}, False])

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def count():
        return rng.randint(0, 3)

    numeric = {name: lambda: rng.choice(BOUNDS) for name in ("minimum", "maximum")}
    numeric |= {name: lambda: rng.choice(BOUNDS) for name in ("exclusiveMinimum", "exclusiveMaximum")}
    numeric["multipleOf"] = lambda: rng.choice([1, 2, 3, 0.5, 0.25, 2.5])
    by_type = {
        "object": {
            "properties": lambda: {name: inner() for name in rng.sample(NAMES, count())},
            "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "required": lambda: rng.sample(NAMES, count()),
            "minProperties": count,
            "maxProperties": count,
        },
        "array": {"items": inner, "prefixItems": several, "minItems": count, "maxItems": count},
        "string": {"pattern": lambda: rng.choice(PATTERNS), "minLength": count, "maxLength": count},
        "integer": numeric,
        "number": numeric,
    }
    general = {
        "anyOf": several,
        "allOf": several,
        "oneOf": several,
        "enum": lambda: rng.sample(VALUES, 4),
        "const": lambda: rng.choice(VALUES),
    }
    kind = rng.choice(["object", *TYPES])
    schema = {name: make() for name, make in by_type.get(kind, {}).items() if rng.random() < 0.45}
    schema |= {name: make() for name, make in general.items() if rng.random() < 0.06}
    if rng.random() < 0.9:
        schema["type"] = kind
    return schema


def random_answer(rng, guide, tokenizer, max_tokens=120):
    """Walk a grammar to its end, leaning to a few tokens so that keys repeat. `None` if it does not end in time."""
    favourites = [*tokenizer.encode('ab""]},0\\'), tokenizer.eos_id]
    tokens = []
    for _ in range(max_tokens):
        choices = [token for token in favourites if guide.allowed[token]]
        if not choices or rng.random() < 0.3:
            choices = np.flatnonzero(guide.allowed).tolist()
        tokens.append(rng.choice(choices))
        if tokens[-1] == tokenizer.eos_id or guide.advance(tokens[-1]):
            return tokenizer.decode(tokens)
    return None
