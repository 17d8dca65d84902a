"""The steps that several scenarios share."""

from instance_manager import Workload
from instance_manager.common import procfs
from tools.check_upgrade.fleet import Fleet
from tools.release import ROOT


def start_the_released_fleet(fleet: Fleet) -> None:
    loaded = fleet.python(fleet.released, "-c", "import instance_manager as m; print(m.__file__)")
    assert loaded.startswith(str(fleet.released)), f"the release is shadowed by {loaded}"
    fleet.start_server(fleet.released)
    fleet.start_agent(fleet.released)


def running_work_is_undisturbed(fleet: Fleet) -> None:
    """Reading a running attempt's log also shows that the agent is connected and knows it."""
    for name, pid in fleet.pids.items():
        assert next(fleet.client.logs(name, follow=True)) == b"began\n"
        workload = fleet.client.show(name)
        assert workload.state == Workload.RUNNING and not workload.ended, workload
        assert fleet.runs(name) == [pid] and procfs.find(pid), f"{name} died or ran again"


def gim_check_finds_nothing(fleet: Fleet) -> None:
    fleet.gim(ROOT, "check")


def both_daemons_stop_cleanly(fleet: Fleet) -> None:
    fleet.stop("agent")
    fleet.stop("server")
