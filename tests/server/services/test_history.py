from instance_manager import Client, Server
from instance_manager.server.services import queue
from instance_manager.v1.workload_pb2 import Workload


def test_a_search_for_a_rare_state_comes_in_stretches_that_the_client_joins(tmp_path, monkeypatch):
    def search(*arguments):
        requests.append(arguments[-1])
        return real(*arguments)

    requests, real = [], queue.search_finished
    monkeypatch.setattr(queue, "MAX_SEARCHED", 2)
    monkeypatch.setattr(queue, "search_finished", search)
    with Server(tmp_path) as server, Client(server.admin_credentials) as client:
        first = client.submit(["true"], hold=True)
        doomed = client.submit(["true"], hold=True, name="rare")
        for job in (first, doomed, client.submit(["true"], hold=True, array="1-7")):
            client.cancel(job)
            assert client.wait(job).state == Workload.CANCELLED

        assert client.history(states=["failed"]) == []
        assert len(requests) == 5
        assert [job.id for job in client.history(states=["cancelled"], name="rare")] == [doomed.id]
        requests.clear()
        assert [job.id for job in client.history(name="rare")] == [doomed.id]
        assert len(requests) == 1
