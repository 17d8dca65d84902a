import io
import threading

import pytest

from instance_manager.client import output
from instance_manager.client.driver import BlockingDriver, finish
from instance_manager.common.credentials import Credentials
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec
from tests.support.waiting import wait_until


def labelled(pieces):
    labeller = output.Labeller()
    return b"".join(labeller.labelled(*piece) for piece in pieces)


def test_progress_is_shown_before_its_line_has_ended():
    out, end = io.BytesIO(), threading.Event()

    async def logs(workload, follow, replica, part):
        yield b"\r%d0%%" % (replica + 1)
        end.wait()

    job = Workload(spec=WorkloadSpec(replicas=2, nodes=1))
    copying = output.copy_output(BlockingDriver(Credentials((), "")), logs, job, out)
    copier = threading.Thread(target=finish, args=(copying,), daemon=True)
    copier.start()
    wait_until(lambda: out.getvalue().count(b"%") == 2)
    end.set()
    copier.join()

    assert sorted(out.getvalue().splitlines(keepends=True)) == [b"[0.0] 10%\n", b"[1.0] 20%\n"]


@pytest.mark.parametrize(
    ("chunks", "shown"),
    [
        ([b"a", b"b\n\nc"], b"> ab\n> \n> c\n"),
        ([b"a\r", b"\nb\r\n"], b"> a\r\n> b\r\n"),
        ([b"\r1", b"0%", b"\r20%", b"\ndone\n"], b"> 10%\r> 20%\n> done\n"),
        ([b"10%\r", b"20%\r"], b"> 10%\r> 20%\r\n"),
    ],
)
def test_each_line_and_each_redrawing_is_labelled(chunks, shown):
    lines = output.Lines()

    assert labelled((b"> ", data) for data in [*map(lines.add, chunks), lines.end()]) == shown


def test_a_process_never_draws_over_anothers_line():
    pieces = [(b"a ", b"\r1%"), (b"b ", b"error\n"), (b"a ", b"\r2%"), (b"b ", b"\r9%")]
    pieces += [(b"a ", b"\n"), (b"b ", b"\n")]

    assert labelled(pieces) == b"a 1%\nb error\na 2%\nb 9%\n"
