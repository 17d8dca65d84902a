"""Every subject's calls together."""

from instance_manager.client.calls.cluster import ClusterCalls
from instance_manager.client.calls.downloading import DownloadCalls
from instance_manager.client.calls.instances import InstanceCalls
from instance_manager.client.calls.signals import SignalCalls
from instance_manager.client.calls.streams import StreamCalls
from instance_manager.client.calls.submitting import SubmitCalls


class AllCalls(DownloadCalls, SubmitCalls, StreamCalls, SignalCalls, InstanceCalls, ClusterCalls):
    """What `AsyncClient` inherits, and what `Client` runs without an event loop."""
