"""The two releases lead in turn."""

import time
from pathlib import Path

from instance_manager import Workload
from tools.check_upgrade.fleet import Fleet
from tools.check_upgrade.steps import both_daemons_stop_cleanly, start_the_released_fleet
from tools.release import ROOT


def usage_is_complete_only_since_the_release_last_led(fleet: Fleet) -> None:
    """`long` runs under both releases in turn, and counts in full."""

    def restart_and_run(code: Path, project: str) -> None:
        fleet.stop("server")
        fleet.start_server(code)
        # A shorter job's charge would wait for the next sweep, which may be the release's.
        fleet.gim(code, "run", "--gpus", "A100:1", "--project", project, "sleep", "1")

    fleet.client.submit(fleet.work("long"), name="long", gpus="H100:1", project="long")
    fleet.wait_until_running("long")
    for project in ("first", "second"):
        restart_and_run(fleet.released, "missed")
        restart_and_run(ROOT, project)
        # A release that led for less than a heartbeat shows only by the work that it charged.
        missed_until = fleet.client.history(project="missed")[0].finished_at
        assert missed_until <= fleet.client.usage_report().complete_since <= time.time()
    complete_since = fleet.client.usage_report().complete_since
    restart_and_run(ROOT, "third")
    fleet.finish("long")
    fleet.expect_end("long", Workload.SUCCEEDED, 0)

    report = fleet.client.usage_report()
    totals = {u.project: u.gpu_seconds for u in fleet.client.usage() if u.project != "missed"}
    assert report.complete_since == complete_since
    assert {row.project for row in report.gpus} - {"missed"} == totals.keys(), report
    for row in (row for row in report.gpus if row.project != "missed"):
        assert row.model and abs(row.held_gpu_seconds - totals[row.project]) < 0.001, row


STEPS = (
    start_the_released_fleet,
    usage_is_complete_only_since_the_release_last_led,
    both_daemons_stop_cleanly,
)
