import signal
import subprocess

from instance_manager.common import procfs
from tests.support.waiting import wait_until


def test_a_child_that_was_forked_after_the_listing_gets_the_signal_too():
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as shell:
        child = int(shell.stdout.readline())
        procfs.signal_with_groups([procfs.find(shell.pid)], signal.SIGTERM)
    assert shell.returncode == -signal.SIGTERM
    wait_until(lambda: not procfs.find(child))


def test_a_group_that_another_process_leads_is_spared():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as leader,
        subprocess.Popen(["sleep", "60"], process_group=leader.pid) as member,
    ):
        procfs.signal_with_groups([procfs.find(member.pid)], signal.SIGTERM)
    assert (leader.returncode, member.returncode) == (0, -signal.SIGTERM)
