"""What a submit needs of the file store."""

from collections.abc import Sequence

from instance_manager.controller.commands.auth import Caller
from instance_manager.server.files.keys import owner_named
from instance_manager.server.files.trees import Trees
from instance_manager.v1.workload_pb2 import WorkloadSpec


def check_files(trees: Trees, specs: Sequence[WorkloadSpec], caller: Caller) -> None:
    """Raise unless each upload is stored for the caller, and there is room to keep files."""
    owner = owner_named(caller.name, caller.is_admin)
    for upload in {spec.upload for spec in specs} - {""}:
        trees.use_upload(owner, upload)
    if any(getattr(spec, "keep", ()) for spec in specs):
        trees.check_can_keep(owner)
