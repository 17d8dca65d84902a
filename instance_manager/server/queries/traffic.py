"""Where a service is reached, and how busy it is."""

from urllib.parse import quote

from instance_manager.controller.gateways import Gateways
from instance_manager.state.snapshot import Snapshot, gateways_of
from instance_manager.state.workload_lifecycle import is_service
from instance_manager.v1.workload_pb2 import Workload


def add_traffic(snapshot: Snapshot, gateways: Gateways, workload: Workload) -> None:
    is_routed = is_service(workload) and workload.spec.port and not workload.HasField("outcome")
    if not is_routed or not (stored := gateways_of(snapshot)):
        return
    traffic, load = workload.traffic, gateways.load(workload.id)
    path = f"/services/{quote(workload.spec.name, safe='')}/"
    bases = {record.value.url.rstrip("/") for record in stored.values() if record.value.url}
    traffic.urls.extend(base + path for base in sorted(bases))
    traffic.in_flight, traffic.waiting = load.in_flight, load.waiting
    traffic.reporting_gateways = gateways.reporting_count()
    traffic.silent_gateways = gateways.silent_count()
