"""Making inputs from examples, and what is asked of every parser."""

import contextlib
import random
import re
import resource
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instance_manager.common.errors import InvalidInput

# Linux lets one argument of a command be this long.
LONGEST = 128 * 2**10
_MOST_KIB = 256 * 2**10
_CORPUS_SIZE = 200
_PIECES = (
    *" \t\n\r\0\x1b\x7f\\\"'%$#*?![](){}<>,.:;/|&@=+-_~^09",
    # Digits, spaces and letters that Python takes for such, and a byte that is not UTF-8.
    *"\u0663\u00b2\uff11\u00a0\u2028\x1c\u0130\u017f\u212a\ufeff\U0001f600\udcff",
    *("..", "../", "%00", "%2f", "-1", "1e999", "nan", "inf", "0000", "9999", "65536"),
    *map(str, (2**31, 2**32, 2**63, 2**64, 10**9 - 1, 10**18 - 1)),
    *("null", "true", "[]", "{}", '""'),
)


class Parser(NamedTuple):
    """`parse` may raise only `errors`. `check` takes the text and the result, and may raise none.

    Both run in an empty folder of their own.
    """

    parse: Callable[[str], Any]
    examples: Sequence[str]
    check: Callable[[str, Any], object] = lambda text, result: None
    errors: tuple[type[Exception], ...] = (InvalidInput,)
    longest: int = LONGEST


@dataclass
class Outcome:
    accepted: int = 0
    refused: int = 0
    # The shortest input for each kind of failure.
    findings: dict[str, str] = field(default_factory=dict)


class TooSlow(BaseException):
    """No parser's `except Exception` may swallow it."""


def as_bytes(text):
    return text.encode(errors="surrogateescape")


def as_text(data):
    return data.decode(errors="surrogateescape")


def mutated(dice, corpus, longest):
    text = dice.choice(corpus)
    for _ in range(dice.choice((1, 1, 1, 2, 3, 6))):
        start, end = _span(dice, text)
        donor = dice.choice(corpus)
        piece = dice.choice((dice.choice(_PIECES), donor[slice(*_span(dice, donor))], ""))
        text = text[:start] + piece + text[dice.choice((start, end)) :]
    # A repeated piece finds deep recursion, huge numbers, and patterns that backtrack.
    if dice.random() < 0.1:
        start, end = _span(dice, text)
        size = longest if dice.random() < 0.05 else dice.choice((20, 20, 100, 100, 5000))
        piece = dice.choice((text[start:end], dice.choice(_PIECES))) or " "
        times = max(0, min(size, longest - len(text))) // len(piece)
        text = text[:start] + piece * times + dice.choice(("", "!")) + text[end:]
    return text[:longest]


def _span(dice, text):
    """A few characters, or a few whole words and marks."""
    edges = range(len(text) + 1)
    if dice.random() < 0.7:
        edges = [0, *(found.end() for found in re.finditer(r"\w+|\W", text))]
    first = dice.randrange(len(edges))
    return edges[first], edges[min(first + dice.choice((1, 1, 2, 4, 8)), len(edges) - 1)]


def fuzz(parser, seed, is_done, limit_seconds):
    """Try the examples, and then changes of them until `is_done(count)`. One input may take
    `limit_seconds` of CPU time."""
    dice, corpus, outcome = random.Random(seed), list(parser.examples), Outcome()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for text in parser.examples:
            if not _try(parser, text, outcome, limit_seconds):
                outcome.findings.setdefault("an example fails", text)
        count = 0
        while not is_done(count := count + 1):
            text = mutated(dice, corpus, parser.longest)
            # What was accepted is changed further, as that reaches deeper than what was refused.
            if _try(parser, text, outcome, limit_seconds) and len(text) < 1000:
                place = len(parser.examples) + dice.randrange(_CORPUS_SIZE)
                corpus[place : place + 1] = [dice.choice((text, dice.choice(parser.examples)))]
    return outcome


def _try(parser, text, outcome, limit_seconds):
    """Returns whether it was accepted, and passed the check."""
    peak, is_accepted, kind = _peak_kib(), False, ""
    try:
        with _cpu_limit(limit_seconds):
            try:
                result = parser.parse(text)
            except parser.errors as error:
                assert str(error), "the error has no message"
                outcome.refused += 1
            else:
                parser.check(text, result)
                outcome.accepted += 1
                is_accepted = True
    except (Exception, TooSlow) as error:
        kind = f"{type(error).__name__} at {_place_of(error)}"
    if _peak_kib() - peak > _MOST_KIB:
        kind = "it takes too much memory"
    if kind:
        outcome.findings[kind] = min(outcome.findings.get(kind, text), text, key=len)
    return is_accepted and not kind


@contextlib.contextmanager
def _cpu_limit(seconds):
    def interrupt(*_):
        raise TooSlow

    began, before = time.process_time(), signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    if time.process_time() - began > seconds:  # An event loop catches even TooSlow.
        raise TooSlow


def _peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _place_of(error):
    """The innermost line of the project's own code, apart from this file."""
    frames = traceback.extract_tb(error.__traceback__)
    own = r"(instance_manager|gim_storage|fuzz_parsers(?!/engine)|tests)/.*"
    places = [f"{found[0]}:{f.lineno}" for f in frames if (found := re.search(own, f.filename))]
    return places[-1] if places else "an unknown place"
