"""A few seeded inputs for each parser, and proof that the fuzzer can object."""

import re

import pytest

from tools.fuzz_parsers.__main__ import PARSERS
from tools.fuzz_parsers.engine import Parser, fuzz

# These start a process or a gateway for each input, or go through YAML.
COSTLY = {"tree", "ignore-file", "gateway-request", "workload-yaml", "config"}


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_withstands_changed_examples(name):
    parser, count = PARSERS[name]._replace(longest=500), 8 if name in COSTLY else 60
    assert fuzz(parser, 0, lambda done: done > count, limit_seconds=60).findings == {}


def unchanged(text, result):
    assert result == text


@pytest.mark.parametrize(
    ("parser", "kind"),
    [
        (Parser(int, ["12"]), "ValueError"),
        (Parser(str.strip, ["a b"], unchanged), "AssertionError"),
        (Parser(re.compile(r"(a|a)*$").match, ["a" * 40 + "b"]), "TooSlow"),
    ],
)
def test_the_fuzzer_finds_a_stray_error_a_wrong_result_and_a_hang(parser, kind):
    count = 0 if kind == "TooSlow" else 100
    findings = fuzz(parser._replace(longest=50), 0, lambda done: done > count, 0.2).findings
    assert any(found.startswith(kind) for found in findings)
