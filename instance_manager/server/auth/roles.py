"""Who may call what. A method that is not listed stops the server from starting."""

from collections.abc import Mapping
from typing import Final

from instance_manager.v1.cluster_pb2 import Token

Roles = frozenset[Token.Role.ValueType]

# Load balancers and process managers carry no token.
ANYONE: Final[Roles] = frozenset()
_AGENTS: Final = frozenset({Token.AGENT})
_GATEWAYS: Final = frozenset({Token.GATEWAY})
_ADMINS: Final = frozenset({Token.ADMIN})
_USERS: Final = _ADMINS | {Token.USER}
# A job's own token may make these calls only about that job.
_JOBS: Final = frozenset({Token.JOB})
READERS: Final = _USERS | {Token.VIEWER}

ROLES: Final[Mapping[str, Roles]] = {
    "AgentService.Connect": _AGENTS,
    "AgentService.SendLog": _AGENTS,
    "AgentService.StoreLogs": _AGENTS,
    "AgentService.Stream": _AGENTS,
    "ClusterService.Check": _ADMINS,
    "ClusterService.CreateApiKey": _USERS,
    "ClusterService.CreateToken": _ADMINS,
    "ClusterService.GetCapabilities": READERS | _AGENTS | _GATEWAYS | _JOBS,
    "ClusterService.ListApiKeys": _USERS,
    "ClusterService.ListEvents": READERS,
    "ClusterService.ListTokens": _ADMINS,
    "ClusterService.RevokeApiKey": _USERS,
    "ClusterService.RevokeToken": _ADMINS,
    "ElectionService.WaitForTakeover": READERS | _AGENTS | _GATEWAYS | _JOBS,
    "FileService.FindMissingChunks": _USERS | _AGENTS,
    "FileService.GetChunks": _USERS | _AGENTS,
    "FileService.GetFileLimits": _USERS | _AGENTS,
    "FileService.GetTree": _USERS | _AGENTS,
    "FileService.PruneFiles": _USERS,
    "FileService.PutChunks": _USERS | _AGENTS,
    "FileService.PutTree": _USERS | _AGENTS,
    "FleetService.ClearGpu": _ADMINS,
    "FleetService.CordonNode": _ADMINS,
    "FleetService.DrainNode": _ADMINS,
    "FleetService.ListInstances": READERS,
    "FleetService.ListNodes": READERS,
    "FleetService.ListPools": READERS,
    "FleetService.ListReadings": READERS,
    "FleetService.RemoveNode": _ADMINS,
    "FleetService.RequestCapacity": _ADMINS,
    "FleetService.Resume": _ADMINS,
    "FleetService.WatchInstances": READERS,
    "FleetService.WatchNodes": READERS,
    "GatewayService.WatchRoutes": _ADMINS | _GATEWAYS,
    "Health.Check": ANYONE,
    "Health.Watch": ANYONE,
    "InstanceManagerService.DeleteInstances": _ADMINS,
    "InstanceManagerService.GetInstanceManagerState": READERS,
    "InstanceManagerService.UpdateInstanceManagerState": _ADMINS,
    "QueueService.CancelReservation": _ADMINS,
    "QueueService.CreateReservation": _ADMINS,
    "QueueService.Explain": READERS,
    "QueueService.GetPressure": READERS,
    "QueueService.GetUsage": READERS,
    "QueueService.GetUsageReport": READERS,
    "QueueService.ListHistory": READERS,
    "QueueService.ListReservations": READERS,
    "ServerReflection.ServerReflectionInfo": READERS | _AGENTS | _GATEWAYS,
    "StreamService.Open": _USERS | _JOBS,
    "StreamService.SendSignal": _USERS | _JOBS,
    "WorkloadService.CancelWorkload": _USERS | _JOBS,
    "WorkloadService.CancelWorkloads": _USERS,
    "WorkloadService.GetWorkload": READERS | _JOBS,
    "WorkloadService.ListWorkloads": READERS,
    "WorkloadService.ReadLog": _USERS,
    "WorkloadService.ReleaseLease": _USERS,
    "WorkloadService.RenewLease": _USERS,
    "WorkloadService.RequeueWorkload": _USERS | _JOBS,
    "WorkloadService.RestartWorkload": _USERS,
    "WorkloadService.RollBackWorkload": _USERS,
    "WorkloadService.Resubmit": _USERS,
    "WorkloadService.ScaleWorkload": _USERS,
    "WorkloadService.Submit": _USERS,
    "WorkloadService.UpdateWorkload": _USERS,
    "WorkloadService.WaitWorkload": READERS,
    "WorkloadService.WatchWorkloads": READERS,
}
