"""The config file of the simulated servers."""

import functools

from instance_manager.common.yaml_files.models import validated
from instance_manager.server.config.schema import Config
from tests.support.cloud import pool

MOST_MACHINES = 4
FPGAS = 2  # on each machine
MAX_GRACE = 3
FLAG_IDLE_AFTER = 4
# The shortest that a config file may say, and one that no run reaches.
SHORT_KEEP, LONG_KEEP = 60, 86_400
USER_QUOTAS, PROJECT_QUOTAS = {"ann": {"gpus": 2}}, {"vision": {"running_jobs": 1}}

_TIMEOUTS = dict.fromkeys(("launch", "listing_lag", "lost", "move", "terminate"), "12s")
_TIMEOUTS |= {"join": "25s", "gpus": "10s", "vanished": "6s", "drain": "40s", "collect": "10s"}


@functools.cache
def fleet_config(least, most, gpus, keep_finished, has_quotas):
    burst = pool(
        gpus=f"H100:{gpus}",
        min_machines=least,
        max_machines=most,
        idle_timeout="6s",
        resources={"fpga": FPGAS},
    )
    queue = {"keep_finished": f"{keep_finished}s", "max_grace": f"{MAX_GRACE}s"}
    queue["flag_idle_after"] = f"{FLAG_IDLE_AFTER}s"
    if has_quotas:
        queue |= {"user_quotas": USER_QUOTAS, "project_quotas": PROJECT_QUOTAS}
    timeouts = _TIMEOUTS | {"retention": f"{keep_finished}s"}
    return validated(Config, {"pools": [burst], "timeouts": timeouts, "queue": queue}).fleet()
