"""Ray's autoscaler in this process, with a cloud that is a dictionary. Nothing opens a socket."""

from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.node_provider import CloudInstance, ICloudInstanceProvider
from ray.autoscaler.v2.instance_manager.reconciler import Reconciler
from ray.autoscaler.v2.instance_manager.subscribers.cloud_resource_monitor import (
    CloudResourceMonitor,
)
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler
from ray.core.generated.autoscaler_pb2 import ClusterResourceState, NodeStatus
from ray.core.generated.instance_manager_pb2 import NodeKind


class Cloud(ICloudInstanceProvider):
    def __init__(self):
        self.machines = {"head": CloudInstance("head", "head", NodeKind.HEAD, True)}
        self.launched = 0

    def get_non_terminated(self):
        return dict(self.machines)

    def launch(self, shape, request_id):
        for kind, count in shape.items():
            for _ in range(count):
                self.launched += 1
                name = f"machine-{self.launched}"
                self.machines[name] = CloudInstance(name, kind, NodeKind.WORKER, True, request_id)

    def terminate(self, ids, request_id):
        for name in ids:
            self.machines.pop(name, None)

    def poll_errors(self):
        return []


def config(workers, most=None):
    most = most or workers
    worker = {"resources": {"GPU": 8}, "min_workers": workers, "max_workers": most}
    content = {
        "cluster_name": "test",
        "provider": {"type": "external", "module": "unused", "disable_node_updaters": True},
        "auth": {},
        "cluster_synced_files": [],
        **{f"{whose}setup_commands": [] for whose in ("", "head_", "worker_")},
        "head_node_type": "head",
        "max_workers": most,
        "upscaling_speed": 10_000,
        "available_node_types": {
            "head": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {**worker, "node_config": {}},
        },
    }
    content["provider"]["disable_launch_config_check"] = True
    return AutoscalingConfig(content, skip_content_hash=True)


def cluster_state(cloud):
    """Ray is running on every machine."""
    state = ClusterResourceState()
    for name, machine in cloud.machines.items():
        resources = {"GPU": 8} if machine.node_type == "worker" else {"node:__internal_head__": 1}
        state.node_states.add(
            node_id=name.encode(),
            instance_id=name,
            ray_node_type_name=machine.node_type,
            status=NodeStatus.RUNNING,
            total_resources=resources,
            available_resources=resources,
        )
    return state


def reconcile(manager, cloud, settings, state=None):
    Reconciler.reconcile(
        manager,
        ResourceDemandScheduler(),
        cloud,
        CloudResourceMonitor(),
        state or cluster_state(cloud),
        cloud.get_non_terminated(),
        settings,
    )
