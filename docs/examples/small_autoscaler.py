"""An autoscaler on gim's store, with no server: read, decide, compare and set.

    python small_autoscaler.py sqlite:///tmp/fleet.db 3

Kill it at any point and run it again, or run several at once: it ends with as many machines as
asked for. A folder stands in for the cloud, with a file for each machine.
"""

import sys
import uuid
from pathlib import Path

from instance_manager import Instance, InstanceStorage, open_storage

CLOUD = Path("machines")
ALIVE = {Instance.REQUESTED, Instance.ALLOCATED}


def decide(instances: list[Instance], wanted: int) -> list[Instance]:
    """The records that bring the fleet to the size wanted. This only states the intent."""
    alive = [instance for instance in instances if instance.status in ALIVE]
    for instance in alive[wanted:]:
        instance.status = Instance.TERMINATING
    missing = range(wanted - len(alive))
    new = [Instance(instance_id=uuid.uuid4().hex, status=Instance.REQUESTED) for _ in missing]
    return alive[wanted:] + new


def act(store: InstanceStorage, instance: Instance) -> None:
    """Both calls to the cloud can be repeated, so a crash before the write costs nothing."""
    machine = CLOUD / instance.instance_id
    if instance.status == Instance.REQUESTED:
        machine.touch()
        instance.status, instance.cloud_instance_id = Instance.ALLOCATED, machine.name
    else:
        machine.unlink(missing_ok=True)
        instance.status = Instance.TERMINATED
    store.upsert_instance(instance, expected_instance_version=instance.version)


def main(url: str, wanted: int) -> None:
    CLOUD.mkdir(exist_ok=True)
    with open_storage(url) as storage:
        store = InstanceStorage("small-autoscaler", storage)
        while True:
            found, version = store.get_instances()
            instances = [found[key] for key in sorted(found)]
            owed = [i for i in instances if i.status in (Instance.REQUESTED, Instance.TERMINATING)]
            if owed:
                act(store, owed[0])
            elif changes := decide(instances, wanted):
                # If anyone wrote since our read, this stores nothing and we decide again.
                store.batch_upsert_instances(changes, expected_storage_version=version)
            else:
                break
    print(f"{len(list(CLOUD.iterdir()))} machines")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
