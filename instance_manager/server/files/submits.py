"""What a submit needs of the file store."""

from collections.abc import Sequence

from instance_manager.common.errors import NotFound
from instance_manager.controller.commands.auth import Caller
from instance_manager.server.files.keys import Owner, owner_named, owner_of
from instance_manager.server.files.trees import Trees
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec


def check_files(
    trees: Trees, specs: Sequence[tuple[WorkloadSpec, Workload | None]], caller: Caller
) -> None:
    """Raise unless each upload is stored for its owner, and there is room to keep files.

    Each spec comes with the service that it updates, if there is one.
    """
    own = owner_named(caller.name, caller.is_admin)
    uploads = {
        (owner_of(live) if live else own, spec.upload) for spec, live in specs if spec.upload
    }
    for owner, tree_id in uploads:
        try:
            trees.use_upload(owner, tree_id)
        except NotFound:
            if owner == own:
                raise
            # An admin is updating another's service, whose files must be its owner's.
            _copy(trees, tree_id, own, owner)
    if any(spec.keep for spec, _ in specs):
        trees.check_can_keep(own)


def _copy(trees: Trees, tree_id: str, source: Owner, target: Owner) -> None:
    tree = trees.get_tree(source, tree_id)
    for index in trees.find_missing(target, tree, is_kept=False):
        hashes = [tree.chunks[index].sha256]
        trees.put_chunks(target, dict(zip(hashes, trees.get_chunks(source, hashes), strict=True)))
    trees.put_tree(target, tree, is_kept=False)
