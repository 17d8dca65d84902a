"""The step of the prepare phase that gets an attempt its image."""

import asyncio
import contextlib
import functools
import importlib
import logging
import pwd
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, TypeVar

from instance_manager.agent.images.cache import ImageCache
from instance_manager.agent.images.errors import Unreachable, UnusableHere
from instance_manager.agent.images.logins import find_login
from instance_manager.agent.runtime import exec_spec
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import GimError, PermanentFailure
from instance_manager.common.images.reference import ImageReference, parse_image
from instance_manager.common.units import format_duration
from instance_manager.v1.agent_pb2 import Assignment, AttemptStatus

if TYPE_CHECKING:
    from instance_manager.agent.images.registry import Repository

_log: Final = logging.getLogger(__name__)
_FIRST_PAUSE_SECONDS: Final = 1.0
_LONGEST_PAUSE_SECONDS: Final = 60.0
# An attempt holds its GPUs while it waits, so these end the wait for an unreachable registry, and
# for a pull that crawls.
_RETRY_SECONDS: Final = 600.0
_PULL_SECONDS: Final = 2 * 3_600.0
# For this long after the registry has let an owner pull an image, it is not asked again.
_FRESH_PROOF_SECONDS: Final = 60.0
# How long an owner with an older proof waits for the registry before that proof is used instead.
_RECHECK_SECONDS: Final = 3.0

_Result = TypeVar("_Result")


@dataclass
class _SharedPull:
    """A pull with one attempt's login, and the attempts that wait for it."""

    login_of: str
    task: asyncio.Task[None] = field(init=False)
    progress: str = ""
    listeners: list[Callable[[str], None]] = field(default_factory=list)

    def tell(self, progress: str) -> None:
        self.progress = progress
        for listener in self.listeners:
            listener(progress)


@dataclass(frozen=True)
class _Request:
    owner: str
    # Equal for the attempts whose logins are sure to be the same.
    login_of: str
    repository: Callable[[], "Repository"]
    tell: Callable[[str], None]


class ImageStep:
    """Resolves tags, checks that owners may use their images, and pulls each image once."""

    def __init__(
        self, settings: AgentSettings, apptainer: Callable[[], str], cache: ImageCache
    ) -> None:
        """`apptainer` gives the path of that program."""
        self._settings, self._apptainer, self._cache = settings, apptainer, cache
        self._pulls: dict[str, _SharedPull] = {}
        # When the registry last let an owner see an image, by the owner and the image's key.
        self._proved_at: dict[tuple[str, str], float] = {}
        self._has_client = False

    def wanted_by(self, assignment: Assignment) -> str:
        return assignment.image and f"{assignment.image} {assignment.image_digest}"

    def release(self, attempt_id: str) -> None:
        self._cache.release(attempt_id)

    async def run(
        self, assignment: Assignment, tell: Callable[[AttemptStatus], None]
    ) -> Mapping[str, Any]:
        exec_spec.check_owner(assignment, self._settings)
        named = parse_image(assignment.image)
        digest = named.digest or assignment.image_digest
        shown = assignment.image.partition("@")[0][:150]
        account = await asyncio.to_thread(exec_spec.account_of, assignment)
        if not self._has_client:
            # Loading the HTTP client is slow, and most agents never need it.
            await asyncio.to_thread(importlib.import_module, f"{__package__}.pull")
            self._has_client = True

        def tell_progress(progress: str) -> None:
            tell(AttemptStatus(detail=f"pulling {shown}" + f": {progress}" * bool(progress)))

        repository = functools.partial(self._repository, named, assignment, account)
        login_of = assignment.workload_id.partition("_")[0] or assignment.attempt_id
        request = _Request(assignment.owner, login_of, repository, tell_progress)
        try:
            if not digest:
                found = await _patiently(lambda: self._resolve(named, request), request)
                tell(AttemptStatus(detail=f"pulling {shown}", image_digest=found))
                # The server chooses the digest, and its next assignment begins this step again.
                await asyncio.Event().wait()
            image = named.pinned(digest)
            self._cache.hold(assignment.attempt_id, image.key)
            await _patiently(lambda: self._get(image, request), request)
        except GimError as error:
            raise type(error)(f"cannot pull {shown}: {error}") from None
        if not named.digest:
            self._cache.set_tag(image.key, named.key)
        return {"image_file": str(self._cache.use(image.key))}

    def _repository(
        self, image: ImageReference, assignment: Assignment, account: pwd.struct_passwd | None
    ) -> "Repository":
        from instance_manager.agent.images.registry import Repository

        # An agent that runs others' work as itself does not lend them its own logins.
        is_own = account and (assignment.owner_is_admin or account.pw_name == assignment.owner)
        environment = assignment.environment
        variables = {**exec_spec.inherited_variables(environment), **environment.variables}
        login = functools.partial(
            find_login, image.registry, variables, account if is_own else None
        )
        return Repository(image, login, self._settings.insecure_registries)

    async def _resolve(self, image: ImageReference, request: _Request) -> str:
        async with request.repository() as repository:
            found = await repository.resolve(image.digest or image.tag)
        now = time.monotonic()
        self._proved_at = {
            k: t for k, t in self._proved_at.items() if now < t + _FRESH_PROOF_SECONDS
        }
        self._proved_at[request.owner, image.pinned(image.digest or found).key] = now
        return found

    async def _get(self, image: ImageReference, request: _Request) -> None:
        await self._prove_access(image, request)
        while image.key not in self._cache:
            await self._join_pull(image, request)
        self._cache.set_proof(image.key, request.owner, True)

    async def _prove_access(self, image: ImageReference, request: _Request) -> None:
        proved_at = self._proved_at.get((request.owner, image.key))
        if proved_at is not None and time.monotonic() < proved_at + _FRESH_PROOF_SECONDS:
            return
        has_proof = image.key in self._cache and self._cache.has_proof(image.key, request.owner)
        try:
            async with asyncio.timeout(_RECHECK_SECONDS if has_proof else None):
                await self._resolve(image, request)
        except PermanentFailure:
            self._cache.set_proof(image.key, request.owner, False)
            raise
        except (Unreachable, TimeoutError):
            if not has_proof:
                raise

    async def _join_pull(self, image: ImageReference, request: _Request) -> None:
        """Wait for the image's pull, or begin it. The failure of a pull with another's login is not
        raised, so that the caller goes on to try with its own."""
        from instance_manager.agent.images.pull import pull

        shared = self._pulls.get(image.key)
        if shared is None or shared.task.done():
            shared = self._pulls[image.key] = _SharedPull(request.login_of)
            work = pull(
                image, request.repository(), self._cache, Path(self._apptainer()), shared.tell
            )
            shared.task = asyncio.create_task(work)
        shared.listeners.append(request.tell)
        request.tell(shared.progress)
        try:
            await asyncio.wait([shared.task])
        finally:
            shared.listeners.remove(request.tell)
            if not shared.listeners:
                shared.task.cancel()
                if self._pulls.get(image.key) is shared:
                    del self._pulls[image.key]
        error = shared.task.exception()
        if error and (shared.login_of == request.login_of or not isinstance(error, GimError)):
            raise error


async def _patiently(work: Callable[[], Awaitable[_Result]], request: _Request) -> _Result:
    """Do the work, and try again with back-off for as long as the registry may come back."""
    pause, give_up_at = _FIRST_PAUSE_SECONDS, None
    request.tell("")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PULL_SECONDS):
            while True:
                try:
                    return await work()
                except Unreachable as error:
                    give_up_at = give_up_at or time.monotonic() + _RETRY_SECONDS
                    if (left := give_up_at - time.monotonic()) <= 0:
                        tried = format_duration(_RETRY_SECONDS)
                        raise Unreachable(f"{error}; gave up after {tried}") from None
                    request.tell(f"{error}; trying again")
                except (GimError, OSError):
                    raise
                except Exception as error:
                    # Users choose the registry, so what it sends must never close the node.
                    _log.exception("a pull met an unexpected error")
                    raise UnusableHere(f"unexpected {type(error).__name__}") from None
                await asyncio.sleep(min(left, pause * random.uniform(0.5, 1)))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    raise Unreachable(f"it took over {format_duration(_PULL_SECONDS)}")
