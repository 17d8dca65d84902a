"""Kinds of setting that several providers take."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character; remove it")
    return text


def _listed(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list, with one entry for each word: [a, b]")
    return value


Text = Annotated[str, AfterValidator(_no_nul)]
Words = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
