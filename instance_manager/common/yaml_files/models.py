"""Checking documents with pydantic, which takes too long to load for a client's usual commands."""

import functools
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import parse_duration, parse_milli, parse_size
from instance_manager.common.yaml_files.keys import check_keys

Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
Duration = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Milli = Annotated[int, BeforeValidator(lambda value: parse_milli(str(value)))]


class StrictModel(BaseModel):
    """The base of the models for users' files.

    It refuses keys that are unknown or left empty, as either would silently mean the default.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def more_keys(cls) -> set[str]:
        """For a model that allows extra keys: which ones."""
        return set()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any) -> Any:
        check_keys(content, cls.model_fields, cls.more_keys)
        return content


D = TypeVar("D", bound=StrictModel)


def validated(model: type[D], content: object, source: str = "", context: Any = None) -> D:
    """`source` names the file; without one the content came from flags. `context` is passed to the
    model's validators."""
    try:
        return model.model_validate(content, context=context)
    except ValidationError as error:
        raise _refusal(error, source) from None


def converted(kind: Any, value: object, where: str) -> Any:
    """The value as this type, by pydantic's rules. `where` names the value in an error."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise _refusal(error, "", where) from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _refusal(error: ValidationError, source: str, *path: str) -> InvalidInput:
    first = error.errors()[0]
    key = ".".join(map(str, (*path, *first["loc"])))
    problem = first["msg"].removeprefix("Value error, ")
    if first["type"] == "missing":
        problem = "is missing; add it"
    elif first["type"] != "value_error":
        problem = f"{problem[0].lower()}{problem[1:]}"
    return InvalidInput(": ".join(filter(None, (source, key, problem))))
