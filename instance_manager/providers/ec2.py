"""Machines on Amazon EC2."""

import contextlib
import hashlib
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple

import boto3
import botocore.exceptions
import botocore.loaders
import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError, ParamValidationError
from pydantic import Field, field_validator

from instance_manager.common.yaml_files.models import StrictModel, validated
from instance_manager.providers._settings import Text, Words
from instance_manager.providers.base import (
    Launch,
    LaunchRefused,
    Machine,
    NoCapacity,
    ProviderError,
)
from instance_manager.providers.cloud import Cloud, RateLimit, Shape, Throttled, TransientError
from instance_manager.providers.cloud_init import cloud_init_script
from instance_manager.providers.ec2_shapes import shape_of
from instance_manager.providers.redact import redact

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_ec2.type_defs import FilterTypeDef, InstanceTypeDef

_CLUSTER_TAG: Final = "gim:cluster"
_INSTANCE_TAG: Final = "gim:instance"
_POOL_TAG: Final = "gim:pool"
# A stopped instance is not gone: its disks are still billed.
_PRESENT: Final[Mapping[str, Literal["up", "stopped", "terminating"]]] = {
    "pending": "up",
    "running": "up",
    "stopping": "stopped",
    "stopped": "stopped",
    "shutting-down": "terminating",
}
# The request token bucket of RunInstances, which an account has in each region.
_LAUNCH_BURST: Final = 5
_LAUNCHES_PER_SECOND: Final = 2
# With one of these, an agent does not offer what its instance type has.
_SHAPING_FLAGS: Final = frozenset({"--fake-gpus", "--exclude-gpu", "--cpus", "--memory"})
_PAGE_SIZE: Final = 1000
_MOST_USER_DATA_BYTES: Final = 16 * 1024
# The rest is for the credentials and the agent's flags.
_MOST_SETUP_BYTES: Final = 10 * 1024
# Shared by all pools, or each would parse and keep its own copy of EC2's large API description.
_LOADER: Final = botocore.loaders.create_loader()

# By error code. Any other goes by its HTTP status.
_ERRORS: Final[Mapping[str, type[ProviderError]]] = {
    "InsufficientAddressCapacity": NoCapacity,
    "InsufficientCapacity": NoCapacity,
    "InsufficientFreeAddressesInSubnet": NoCapacity,
    "InsufficientHostCapacity": NoCapacity,
    "InsufficientInstanceCapacity": NoCapacity,
    "InsufficientReservedInstanceCapacity": NoCapacity,
    "InsufficientVolumeCapacity": NoCapacity,
    "ReservationCapacityExceeded": NoCapacity,
    "SpotMaxPriceTooLow": NoCapacity,
    "UnfulfillableCapacity": NoCapacity,
    "EC2ThrottledException": Throttled,
    "RequestLimitExceeded": Throttled,
    "RequestResourceCountExceeded": Throttled,
    "RequestThrottled": Throttled,
    # These two come from STS, when the server assumes a role.
    "Throttling": Throttled,
    "ThrottlingException": Throttled,
    "RequestTimeout": TransientError,
    # An earlier call with this token made a machine, which is not listed yet.
    "IdempotentParameterMismatch": ProviderError,
}


class _Ec2Settings(StrictModel):
    region: str
    image: str
    instance_type: str
    spot: bool = False
    subnet: str = ""
    security_groups: Words = ()
    key_name: str = ""
    instance_profile: str = ""
    launch_template: str = ""
    tags: dict[str, str] = Field(default_factory=dict)
    profile: str = ""
    setup: Text = ""
    gim: Text = "gim"
    agent_flags: Words = ()

    @field_validator("region")
    @classmethod
    def _check_region(cls, region: str) -> str:
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
            raise ValueError(f"{region!r} is not a region; write one such as us-east-1")
        return region

    @field_validator("tags")
    @classmethod
    def _check_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        for key in tags:
            if key.lower().startswith(("gim:", "aws:")):
                raise ValueError(f"{key!r} has a reserved prefix; rename it")
        return tags

    @field_validator("setup")
    @classmethod
    def _check_setup(cls, setup: str) -> str:
        if len(setup.encode()) > _MOST_SETUP_BYTES:
            raise ValueError(f"is over {_MOST_SETUP_BYTES >> 10} KiB; have it fetch the rest")
        return setup


class _Clients(NamedTuple):
    retrying: "EC2Client"
    # A refusal that followed a hidden retry would not prove that nothing was created.
    single_try: "EC2Client"


class Ec2Provider(Cloud):
    """The `ec2` provider. It launches instances of one type in one region, and finds them again by
    their tags."""

    def __init__(self, settings: Mapping[str, Any], cluster_id: str, data_dir: Path) -> None:
        super().__init__(settings, cluster_id, data_dir)
        self._settings = validated(_Ec2Settings, dict(settings))
        # Two profiles may lead to one account, so all pools of a region share the bucket.
        self.launch_limit = RateLimit(self._settings.region, _LAUNCH_BURST, _LAUNCHES_PER_SECOND)
        self._connected: _Clients | None = None
        self._connecting = threading.Lock()

    def launch(self, launch: Launch) -> Machine:
        request = self._request(launch)
        # Two things keep a retry from making a second machine. The client token works while the
        # listing lags, and this look-up works when the request has changed since the first try.
        with self._failing_as(LaunchRefused):
            client = self._clients().single_try
            earlier = self._describe(
                {"Name": f"tag:{_INSTANCE_TAG}", "Values": [launch.instance_id]}
            )
        try:
            instances = earlier or client.run_instances(**request)["Instances"]
        except Exception as error:
            raise _kind_of(error)(_message(error, launch.credentials)) from None
        for instance in instances:
            if instance["State"]["Name"] in _PRESENT:
                return Machine(instance["InstanceId"], launch.instance_id, launch.pool)
        raise LaunchRefused(f"the machine of {launch.instance_id} has been terminated already")

    def machines(self) -> list[Machine]:
        with self._failing_as(ProviderError):
            instances = self._describe({"Name": "instance-state-name", "Values": [*_PRESENT]})
        return [
            Machine(
                each["InstanceId"],
                _tag(each, _INSTANCE_TAG),
                _tag(each, _POOL_TAG),
                state=_state(each),
            )
            for each in instances
        ]

    def terminate(self, machine_id: str) -> None:
        # Here InvalidInstanceID.NotFound is an error. The machine was just seen, so it means that
        # part of EC2 has yet to hear of it, not that it is gone.
        with self._failing_as(ProviderError):
            seen = self._describe({"Name": "instance-id", "Values": [machine_id]})
            if any(i["InstanceId"] == machine_id and _state(i) != "terminating" for i in seen):
                self._clients().retrying.terminate_instances(InstanceIds=[machine_id])

    def shape(self) -> Shape | None:
        if _SHAPING_FLAGS & {flag.partition("=")[0] for flag in self._settings.agent_flags}:
            return None
        wanted: Any = [self._settings.instance_type]
        with self._failing_as(ProviderError):
            answer = self._clients().retrying.describe_instance_types(InstanceTypes=wanted)
            return shape_of(answer["InstanceTypes"][0])

    def _describe(self, wanted: "FilterTypeDef") -> list["InstanceTypeDef"]:
        """This cluster's instances that pass the filter."""
        paginator = self._clients().retrying.get_paginator("describe_instances")
        pages = paginator.paginate(
            Filters=[{"Name": f"tag:{_CLUSTER_TAG}", "Values": [self.cluster_id]}, wanted],
            PaginationConfig={"PageSize": _PAGE_SIZE},
        )
        found = {
            instance["InstanceId"]: instance
            for page in pages
            for reservation in page["Reservations"]
            for instance in reservation["Instances"]
            if _tag(instance, _CLUSTER_TAG) == self.cluster_id  # Filters allow wildcards.
        }
        return list(found.values())

    def _request(self, launch: Launch) -> dict[str, Any]:
        settings = self._settings
        script = cloud_init_script(
            launch, setup=settings.setup, gim=settings.gim, agent_flags=settings.agent_flags
        )
        if len(script.encode()) > _MOST_USER_DATA_BYTES:
            raise LaunchRefused("the user data is over EC2's 16 KiB; shorten `setup` or the labels")
        ours = {
            _CLUSTER_TAG: self.cluster_id,
            _INSTANCE_TAG: launch.instance_id,
            _POOL_TAG: launch.pool,
        }
        named = {"Name": launch.instance_id, **settings.tags, **ours}
        tags = [{"Key": key, "Value": value} for key, value in sorted(named.items())]
        # A token is at most 64 characters, and all clusters in the account draw on one supply.
        token = hashlib.sha256(f"{self.cluster_id}/{launch.instance_id}".encode()).hexdigest()
        profile, template = settings.instance_profile, settings.launch_template
        request = {
            "ClientToken": token,
            "MinCount": 1,
            "MaxCount": 1,
            "ImageId": settings.image,
            "InstanceType": settings.instance_type,
            "UserData": script,
            "TagSpecifications": [
                {"ResourceType": kind, "Tags": tags} for kind in ("instance", "volume")
            ],
            "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
            "SubnetId": settings.subnet,
            "SecurityGroupIds": list(settings.security_groups),
            "KeyName": settings.key_name,
            "IamInstanceProfile": profile and {"Name": profile},
            "LaunchTemplate": template and {"LaunchTemplateName": template},
        }
        if settings.spot:
            # A persistent request would replace the machine after we had terminated it.
            options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
        else:
            request["InstanceInitiatedShutdownBehavior"] = "terminate"
        return {name: value for name, value in request.items() if value}

    def _clients(self) -> _Clients:
        with self._connecting:
            if self._connected is None:
                core = botocore.session.Session(profile=self._settings.profile or None)
                core.register_component("data_loader", _LOADER)
                session = boto3.Session(botocore_session=core, region_name=self._settings.region)
                self._connected = _Clients(_client(session, tries=4), _client(session, tries=1))
            return self._connected

    @contextlib.contextmanager
    def _failing_as(self, kind: type[ProviderError]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # botocore's parsers and credential sources share no base.
            if issubclass(passing := _kind_of(error), TransientError):
                raise passing(_message(error)) from None
            self._connected = None  # So that keys which are added or renewed get read.
            raise kind(_message(error)) from None


def _client(session: boto3.Session, tries: int) -> "EC2Client":
    config = Config(
        connect_timeout=10,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": tries},
    )
    return session.client("ec2", config=config)


def _tag(instance: "InstanceTypeDef", key: str) -> str:
    return next((tag["Value"] for tag in instance.get("Tags", ()) if tag["Key"] == key), "")


def _state(instance: "InstanceTypeDef") -> Literal["up", "stopped", "terminating"]:
    return _PRESENT.get(instance["State"]["Name"], "terminating")


def _kind_of(error: Exception) -> type[ProviderError]:
    """What the error would mean if RunInstances had raised it."""
    if isinstance(error, ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        by_class = {4: LaunchRefused, 5: TransientError}.get(status // 100, ProviderError)
        otherwise = {408: TransientError, 429: Throttled}.get(status, by_class)
        return _ERRORS.get(error.response.get("Error", {}).get("Code", ""), otherwise)
    if isinstance(error, botocore.exceptions.ConnectionError | botocore.exceptions.HTTPClientError):
        return TransientError
    return LaunchRefused if isinstance(error, ParamValidationError) else ProviderError


def _message(error: Exception, credentials: str = "") -> str:
    if isinstance(error, NoCredentialsError):
        return "no AWS keys were found; give the server a role, a `profile` or AWS's variables"
    if isinstance(error, ClientError):
        details = error.response.get("Error", {})
        cause = f"{details.get('Code')}: {details.get('Message')}"
        return redact(f"EC2 answered {error.operation_name} with {cause}", credentials)
    return redact(f"the call to EC2 failed: {error}", credentials)
