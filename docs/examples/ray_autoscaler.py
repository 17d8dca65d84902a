"""Ray's own autoscaler on gim's store, so that it remembers its instances after a restart.

    ray start --head --no-monitor
    python ray_autoscaler.py --address 127.0.0.1:6379 --config cluster.yaml \\
        --store sqlite:///var/lib/ray/instances.db
"""

import argparse

from ray.autoscaler.v2 import autoscaler
from ray.autoscaler.v2.instance_manager.config import FileConfigReader, ReadOnlyProviderConfigReader
from ray.autoscaler.v2.monitor import AutoscalerMonitor

from instance_manager import Storage, open_storage


def keep_instances_in(storage: Storage) -> None:
    # Ray has no setting for its store: it calls this name once, as it starts.
    autoscaler.InMemoryStorage = lambda: storage


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", required=True, help="the head's HOST:PORT")
    parser.add_argument("--store", required=True, help="a store's URL")
    parser.add_argument("--config", help="Ray's cluster file; without it, nodes are only watched")
    options = parser.parse_args()
    with open_storage(options.store) as storage:
        keep_instances_in(storage)
        if options.config:
            config = FileConfigReader(options.config, skip_content_hash=True)
        else:
            config = ReadOnlyProviderConfigReader(options.address)
        AutoscalerMonitor(options.address, config).run()


if __name__ == "__main__":
    main()
