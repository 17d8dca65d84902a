"""Machines that the operator's own programs launch, list and terminate."""

import dataclasses
import json
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from instance_manager.common.yaml_files.models import Duration, StrictModel, validated
from instance_manager.providers import _programs
from instance_manager.providers._host import file_name, try_lock
from instance_manager.providers._settings import Words
from instance_manager.providers.base import (
    Launch,
    LaunchRefused,
    Machine,
    NoCapacity,
    Provider,
    ProviderError,
)
from instance_manager.providers.redact import last_line, redact

_REFUSALS: Final = {"no_capacity": NoCapacity, "refused": LaunchRefused}

_Program = Annotated[Words, Field(min_length=1)]


class _CommandSettings(StrictModel):
    launch: _Program
    list: _Program
    terminate: _Program
    timeout: Duration = Field(120.0, gt=0, le=3600)
    options: dict[str, Any] = Field(default_factory=dict)


class _Answer(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _LaunchAnswer(_Answer):
    id: str = Field(min_length=1)


class _RefusalAnswer(_Answer):
    error: Literal["no_capacity", "refused"]
    message: str = ""


class _ListedMachine(_LaunchAnswer):
    # Required: a program that forgot it would make the whole fleet look gone.
    cluster_id: str | None
    instance_id: str | None = None
    pool: str | None = None


class _ListAnswer(_Answer):
    machines: list[_ListedMachine]


_A = TypeVar("_A", bound=_Answer)


class CommandProvider(Provider):
    """The `command` provider. It runs one of the operator's programs for each call, and exchanges
    JSON with it."""

    def __init__(self, settings: Mapping[str, Any], cluster_id: str, data_dir: Path) -> None:
        super().__init__(settings, cluster_id, data_dir)
        self._settings = validated(_CommandSettings, dict(settings))

    def launch(self, launch: Launch) -> Machine:
        # The program inherits this lock, so a retry knows of one that outlived its server.
        path = self.data_dir / "launching" / file_name(f"{self.cluster_id}-{launch.instance_id}")
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.open("w") as lock:
                if not try_lock(lock):
                    return self._launched_earlier(launch)
                try:
                    return self._launch_locked(launch, lock.fileno())
                finally:
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise ProviderError(redact(f"cannot use {path}: {error.strerror}")) from error

    def machines(self) -> list[Machine]:
        listing = _parsed("list", _ListAnswer, self._run("list", {}))
        ours = {each.id: each for each in listing.machines if each.cluster_id == self.cluster_id}
        return [Machine(each.id, each.instance_id or "", each.pool or "") for each in ours.values()]

    def terminate(self, machine_id: str) -> None:
        if any(machine.id == machine_id for machine in self.machines()):
            _check_exit("terminate", self._run("terminate", {"id": machine_id}))

    def _find(self, launch: Launch) -> Machine | None:
        found = (each for each in self.machines() if each.instance_id == launch.instance_id)
        return next(found, None)

    def _launched_earlier(self, launch: Launch) -> Machine:
        if machine := self._find(launch):
            return machine
        raise ProviderError("an earlier run of the launch program has not ended yet")

    def _launch_locked(self, launch: Launch, lock: int) -> Machine:
        try:
            if machine := self._find(launch):
                return machine
        except ProviderError as error:
            raise LaunchRefused(str(error)) from error
        result = self._run("launch", dataclasses.asdict(launch), keep=[lock])
        try:
            refusal = _RefusalAnswer.model_validate_json(result.output)
        except ValidationError:
            launched = _parsed("launch", _LaunchAnswer, result, launch.credentials)
            return Machine(launched.id, launch.instance_id, launch.pool)
        reason = redact(refusal.message, launch.credentials) or refusal.error.replace("_", " ")
        raise _REFUSALS[refusal.error](f"the launch program said: {reason}")

    def _run(
        self, action: str, request: Mapping[str, Any], keep: Sequence[int] = ()
    ) -> _programs.ProgramResult:
        common = {"cluster_id": self.cluster_id, "options": self._settings.options}
        text = json.dumps({**common, **request}) + "\n"
        command = getattr(self._settings, action)
        try:
            return _programs.run(command, text.encode(), self._settings.timeout, keep)
        except (_programs.ProgramNotStarted, _programs.ProgramStopped, OSError) as error:
            refused = action == "launch" and isinstance(error, _programs.ProgramNotStarted)
            kind = LaunchRefused if refused else ProviderError
            raise kind(f"the {action} program {error}") from error


def _check_exit(action: str, result: _programs.ProgramResult, credentials: str = "") -> None:
    if result.code:
        # Not units.format_ending: a running server of the first release may load this module.
        name = next((f" ({each.name})" for each in signal.Signals if each == -result.code), "")
        how = (
            f"exited with code {result.code}"
            if result.code > 0
            else f"got signal {-result.code}{name}"
        )
        said = last_line(result.errors.decode(errors="replace"), credentials)
        raise ProviderError(f"the {action} program {how}{': ' if said else ''}{said}")


def _parsed(
    action: str, model: type[_A], result: _programs.ProgramResult, credentials: str = ""
) -> _A:
    _check_exit(action, result, credentials)
    try:
        return model.model_validate_json(result.output)
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
        # The error's own text would quote the output, which may hold the token.
        raise ProviderError(
            f"the {action} program printed a wrong answer ({problem}); "
            "it must print one JSON object, and anything else on standard error"
        ) from None
