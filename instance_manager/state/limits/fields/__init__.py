"""The limit on every field of every request and agent message.

The limits are generous: they are there to keep one caller from harming the rest, not to judge what
is sensible. A request that is past one is refused. What an agent says about its attempts and its
faults is cut or clamped instead, because refusing it would leave its jobs running for ever.

Rules that involve several fields of a spec are in spec_rules.py, and those that involve the state
of the cluster are with the commands.
"""

from typing import Final

from instance_manager.state.limits.fields.agents import AGENTS
from instance_manager.state.limits.fields.cluster import AUTOSCALERS, CLUSTER, FLEET, QUEUE
from instance_manager.state.limits.fields.shared import Limits
from instance_manager.state.limits.fields.streams import FILES, GATEWAYS, STREAMS
from instance_manager.state.limits.fields.workloads import WORKLOADS

LIMITS: Final[Limits] = {
    **FILES,
    **GATEWAYS,
    **WORKLOADS,
    **STREAMS,
    **QUEUE,
    **FLEET,
    **CLUSTER,
    **AUTOSCALERS,
    **AGENTS,
}
