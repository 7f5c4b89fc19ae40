"""Hypothesis strategies that corrupt a file's bytes or one value in its JSON."""

import json
import os
from functools import reduce
from operator import getitem

from hypothesis import Phase, settings
from hypothesis import strategies as st

_INVALID_BYTES = [
    *(b"", b",", b";", b" ", b'"', b"\n", b"\r", b"-", b".", b":", b"\0", b"\xff", b"\xff" * 4),
    *(b"0", b"e999", b"nan", b"inf", b"9" * 20, b"9" * 5000, b"[" * 5000, b"]", b"{", b"*"),
]
_REPLACEMENT_VALUES = [
    None,
    True,
    0,
    -1,
    2**31,
    2**63,
    -(10**30),
    1e308,
    0.5,
    "",
    "x",
    "\0",
    "1",
    [],
    [0],
    [[]],
    {},
]
_REMOVED = object()


def make_fuzz_settings(example_count):
    """Return Hypothesis settings for `example_count` examples, multiplied by DOPPLERLENS_TEST_EFFORT."""
    multiplier = int(os.environ.get("DOPPLERLENS_TEST_EFFORT", "1"))
    return settings(
        max_examples=example_count * multiplier, phases=[Phase.generate]
    )  # a seed cannot be shrunk


@st.composite
def corrupt_bytes(draw, content):
    """Truncate `content`, replace one byte, or splice in an invalid byte sequence."""
    random = draw(st.randoms(use_true_random=True))  # Default draws are biased to low offsets.
    offset = random.randrange(len(content))
    mutation = random.choices(["truncate", "replace", "splice"], [1, 3, 6])[0]
    if mutation == "truncate":
        return content[:offset]
    replacement = bytes([random.randrange(256)]) if mutation == "replace" else random.choice(_INVALID_BYTES)
    return (
        content[:offset]
        + replacement
        + content[offset + (1 if mutation == "replace" else random.choice([0, 1, 1, 4, 12])) :]
    )


@st.composite
def corrupt_json_value(draw, content):
    """Remove or replace one value, so that the JSON still parses."""
    random = draw(st.randoms(use_true_random=True))
    document = [json.loads(content)]
    *parent_keys, last_key = random.choice(list(_iter_key_paths(document)))
    parent = reduce(getitem, parent_keys, document)
    value = random.choice([*_REPLACEMENT_VALUES, *[_REMOVED] * 3])
    if value is _REMOVED:
        del parent[last_key]
    else:
        parent[last_key] = value
    return json.dumps(document)[1:-1].encode()


def make_corruption_strategy(path):
    """Return a strategy for corrupted copies of the content of `path`."""
    content = path.read_bytes()
    return (
        corrupt_bytes(content) | corrupt_json_value(content)
        if path.suffix == ".json"
        else corrupt_bytes(content)
    )


def _iter_key_paths(node, parent_keys=()):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield (*parent_keys, key)
        yield from _iter_key_paths(node[key], (*parent_keys, key))
