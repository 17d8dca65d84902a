import subprocess
import sys

import pytest

import instance_manager
from instance_manager import Controller, GimError, InMemoryStorage, Scorer, Server, Workload
from instance_manager.v1.agent_pb2 import AttemptStatus, Report
from instance_manager.v1.node_pb2 import Inventory
from instance_manager.v1.workload_pb2 import Exit, Part, WorkloadSpec


@pytest.fixture
def example(pytestconfig, tmp_path):
    def start(name, *arguments):
        command = [sys.executable, pytestconfig.rootpath / "docs/examples" / name, *arguments]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    return start


@pytest.mark.slow
def test_racing_autoscalers_end_with_the_fleet_that_was_asked_for(example, tmp_path):
    store = f"sqlite://{tmp_path}/fleet.db"

    for wanted in ("20", "5"):
        racers = [example("small_autoscaler.py", store, wanted) for _ in range(3)]
        assert [racer.communicate()[0] for racer in racers] == [f"{wanted} machines\n"] * 3


@pytest.mark.slow
def test_the_autoscaler_in_the_manual_runs_a_job_on_a_machine_of_its_own(example, pytestconfig):
    running = example("autoscaler.py")
    output, _ = running.communicate(timeout=60)

    assert (running.returncode, output) == (0, "launched in eu\nscored by full placement\n")
    source = (pytestconfig.rootpath / "docs/examples/autoscaler.py").read_text()
    manual = (pytestconfig.rootpath / "docs/embedding.md").read_text()
    assert source in manual
    assert output in manual
    assert len(source.splitlines()) <= 60


def test_the_custom_scorer_takes_the_cheap_node_first(example):
    output, _ = example("custom_scorer.py").communicate()

    assert output == "job 1 runs on spot\njob 2 runs on on-demand\n"


def test_the_store_and_instance_classes_import_neither_grpc_nor_numpy():
    program = (
        "import sys\n"
        "from instance_manager import InstanceManager, InstanceStorage, SnapshotCache\n"
        "from instance_manager import RedisStorage, open_storage\n"
        "InstanceManager(InstanceStorage('c', open_storage('memory://'))).delete_instances([])\n"
        "print(sorted({'grpc', 'numpy'} & sys.modules.keys()))"
    )

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_every_public_name_loads():
    assert [getattr(instance_manager, n).__name__ for n in dir(instance_manager)] == sorted(
        instance_manager.__all__
    )


def test_an_embedded_controller_takes_a_job_from_assignment_to_exit():
    controller = Controller(InMemoryStorage())
    controller.offer("a", Inventory())
    job = controller.submit(WorkloadSpec(command=["work"]))
    controller.run_once()

    wanted = controller.assignments("a")
    (attempt,) = wanted.assignments
    ended = AttemptStatus(attempt_id=attempt.attempt_id, state=Part.ENDED, exit=Exit(code=0))
    controller.report("a", Report(applied_version=wanted.version, attempts=[ended]))
    controller.run_once()

    assert controller.get(job.id).state == Workload.SUCCEEDED


def test_an_embedded_server_places_real_work_with_the_programs_scorer(site):
    last_name = Scorer("last", 1000, lambda c: [node.name == "b" for node in c.nodes])

    with Server(site.data, scorers=[last_name]):
        site.agent("a")
        site.agent("b")
        assert site.out("run", "--gpus", "1", "printenv", "GIM_NODE") == "b\n"
        with pytest.raises(GimError, match="another server"), Server(site.data):
            pass
