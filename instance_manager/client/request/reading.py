"""Making submissions from a caller's arguments, or from a file."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instance_manager.client.request.fields import read_request
from instance_manager.client.request.submission import to_submission
from instance_manager.client.request.values import (
    listed,
    named_values,
    parse_labels,
    parse_part_resources,
)
from instance_manager.client.shell_syntax import unread_syntax
from instance_manager.common.errors import InvalidInput
from instance_manager.common.yaml_files.reading import read_documents
from instance_manager.v1.workload_service_pb2 import Submission

log = logging.getLogger(__name__)


def submission_of(content: Any, source: str = "") -> Submission:
    """`source` names the file; without one the content came from flags."""
    try:
        request = read_request(content)
    except InvalidInput as error:
        raise InvalidInput(f"{source}: {error}" if source else str(error)) from None
    return to_submission(request, content)


def submission_for(command: object, options: Mapping[str, object]) -> Submission:
    """From a caller's arguments. A list of words is taken to be just what the caller meant."""
    submission = submission_of({"command": command, **options})
    for warning in unread_syntax(command) if isinstance(command, str) else ():
        log.warning("%s", warning)
    return submission


_MERGED_KEYS = {"env", "node_labels", "labels", "resources"}
_MAX_WARNINGS = 5  # A generated file may repeat one mistake thousands of times.


def _overridden(entry: Any, overrides: Mapping[str, Any]) -> Any:
    """A variable, a label or a resource replaces the file's of that name, and leaves the others."""
    if not isinstance(entry, dict):
        return entry
    merged = entry | dict(overrides)
    for key in entry.keys() & overrides.keys() & _MERGED_KEYS:
        read = {"resources": parse_part_resources, "labels": parse_labels}.get(key, named_values)
        old, new = read(entry[key]), read(overrides[key])
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            merged[key] = {**old, **new}
    return merged


def _beside(file: Path, entry: Any) -> Any:
    """A file's `upload` starts from the file's folder. A pipe has none, so this one serves."""
    folder = entry.get("upload") if isinstance(entry, dict) else None
    if not isinstance(folder, str) or not folder.strip() or folder.startswith("~"):
        return entry
    is_pipe = not file.is_file() or str(file.parent) in ("/dev", "/dev/fd")
    return entry if is_pipe else entry | {"upload": str(file.parent / folder)}


def submissions_in(path: Path, overrides: Mapping[str, Any] | None = None) -> list[Submission]:
    """Each document holds one workload or a list of them."""
    overrides = overrides or {}
    entries = [entry for document in read_documents(path) for entry in listed(document)]
    if not entries:
        raise InvalidInput(f"{path} holds no workload; it needs at least a `command`")
    submissions, warnings = [], []
    for position, entry in enumerate(entries, 1):
        source = f"{path}, workload {position}" if len(entries) > 1 else str(path)
        submissions.append(submission_of(_overridden(_beside(path, entry), overrides), source))
        command = None if "command" in overrides else entry.get("command")
        found = unread_syntax(command, named_values(entry.get("env")))
        warnings += [f"{source}: {warning}" for warning in found]
    for warning in warnings[:_MAX_WARNINGS]:
        log.warning("%s", warning)
    return submissions
