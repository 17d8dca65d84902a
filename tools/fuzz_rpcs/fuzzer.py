"""One seeded run: random calls to a server, with the oracle's checks between them."""

import contextlib
import itertools
import random
from collections import Counter, deque

import grpc

from instance_manager import NotFound
from instance_manager.v1.agent_pb2 import Heartbeat, Hello, Report, SendLogRequest
from instance_manager.v1.gateway_service_pb2 import GatewayReport
from instance_manager.v1.stream_service_pb2 import Frame
from instance_manager.v1.workload_pb2 import WorkloadSpec
from tests.support.world import KEY, inventory
from tools.fuzz_rpcs import groundwork, oracle
from tools.fuzz_rpcs.agent import Agent
from tools.fuzz_rpcs.hostile import spoil
from tools.fuzz_rpcs.plausible import CAPABILITIES, TARGET, Plausible
from tools.fuzz_rpcs.rig import KINDS, METHODS, Rig

AGENT_MESSAGES = ("hello", "inventory", "heartbeat", "report")
# The oracle calls Check, and the agents call Connect.
ACTIONS = sorted({*METHODS, *AGENT_MESSAGES} - {"Check", "Connect"})
WEIGHTS = {"Submit": 14, "Open": 3, "report": 8, "inventory": 3, "heartbeat": 2, "RemoveNode": 0.3}
GROUNDWORK_EVERY = 30  # calls, which soon cancel or change it
READS = ("Get", "List", "Watch", "Wait", "Explain", "ReadLog", "SendLog")
# These may rightly never end, so they get only long enough to show an error.
ENDLESS = ("Watch", "Wait", "ReadLog")
REFUSALS = {
    grpc.StatusCode[name]
    for name in (
        "ABORTED",
        "ALREADY_EXISTS",
        "FAILED_PRECONDITION",
        "INVALID_ARGUMENT",
        "NOT_FOUND",
        "OUT_OF_RANGE",
        "PERMISSION_DENIED",
    )
}


class Fuzzer:
    """A seed fixes the choices. What they refer to also depends on the server's timing."""

    def __init__(self, folder, seed, *, most_entries=10_001, patience=30):
        """`patience` is the seconds that the server has for a call, a small job or a cancel."""
        self._rng, self._most_entries, self._patience = random.Random(seed), most_entries, patience
        self._plausible, self._rig = Plausible(self._rng), Rig(folder)
        self._numbers, self._recent = itertools.count(), deque(maxlen=30)
        self.accepted, self.refused, self.slowest_job = Counter(), Counter(), 0

    def __enter__(self):
        offered = inventory("witness", 1, admins_only=True, labels=oracle.WITNESS_LABELS)
        self._rig.agents.append(Agent(Hello(node_name="witness", node_key=KEY, inventory=offered)))
        self._rig.start()
        self._revive_agents()
        return self

    def __exit__(self, _, error, __):
        self._rig.stop()
        if error:
            calls = (f"{name} {' '.join(str(sent).split())[:400]}" for name, sent in self._recent)
            error.add_note("\n  ".join(["The latest calls:", *calls]))

    def round(self, calls, check_every=1, actions=ACTIONS):
        """Make the calls, restart the server, and cancel everything by force.

        The oracle looks after every `check_every` accepted calls that may have changed something.
        """
        weights, changes = [WEIGHTS.get(action, 1) for action in actions], 0
        for number, action in enumerate(self._rng.choices(actions, weights, k=calls)):
            self._revive_agents()
            if not number % GROUNDWORK_EVERY:
                self._lay_groundwork()
            is_accepted = self._act(action)
            (self.accepted if is_accepted else self.refused)[action] += 1
            if is_accepted and not action.startswith(READS):
                changes += 1
                if not changes % check_every:
                    self._check()
        self._check()
        # Half of the rounds take their work into the restart.
        if self._rng.random() < 0.5:
            self._clear()
        self._rig.stop()
        self._rig.start()
        self._check()
        self._clear()

    def _lay_groundwork(self):
        try:
            groundwork.lay(self._rig, self._plausible.made, self._patience)
        except grpc.RpcError as error:  # No node may be left that could run it.
            self._check_refusal("the groundwork", error)

    def _check(self):
        self._revive_agents()
        self.slowest_job = max(self.slowest_job, oracle.small_job_runs(self._rig, self._patience))
        oracle.listings_are_json(self._rig, self._plausible.made["workload"][-1:])
        for agent in self._rig.agents:
            agent.report()

    def _clear(self):
        """Force everything to end, and undo what would keep the next round's work from running."""
        rig = self._rig
        self._revive_agents()
        for agent in rig.agents:
            agent.report()
        oracle.forced_cancel_frees_everything(rig, self._patience)
        oracle.nothing_is_set_aside(rig)
        for reservation in rig.admin.reservations():
            with contextlib.suppress(NotFound):  # It has just ended.
                rig.admin.unreserve(reservation.id)
        for agent in rig.agents[1:]:
            agent.close()
            with contextlib.suppress(NotFound):
                rig.admin.remove_node(agent.hello.node_name)
        del rig.agents[1:]

    def _revive_agents(self):
        """A bad inventory ends a stream, and a node that was removed cannot come back."""
        agents = self._rig.agents
        for agent in [agent for agent in agents if not agent.is_connected]:
            if agent.error and agent.error.code() != grpc.StatusCode.CANCELLED:
                self._check_refusal("an agent's stream", agent.error)
            if not self._join(agent):
                agents.remove(agent)
        if all(agent.hello.node_name != TARGET for agent in agents):
            offered = inventory(TARGET, 8, capabilities=CAPABILITIES)
            key = f"{KEY} {next(self._numbers)}"
            agents.append(Agent(Hello(node_name=TARGET, node_key=key, inventory=offered)))
            self._rig.connect(agents[-1])

    def _join(self, agent):
        try:
            self._rig.connect(agent)
        except grpc.RpcError as error:
            agent.close()
            self._check_refusal("Connect", error)
            return False
        return True

    def _spoiled(self, message):
        for _ in range(self._rng.choice((0, 0, 1, 1, 1, 2))):
            spoil(message, self._rng, self._most_entries)
        return message

    def _act(self, action):
        """Returns whether the server accepted it. Only a hello of an agent's messages is answered,
        so the others count as accepted."""
        target = next(a for a in self._rig.agents if a.hello.node_name == TARGET)
        self._plausible.made["attempt"] = list(target.statuses)
        if action == "hello":
            return self._add_agent()
        if action in ("Open", "Stream"):
            return self._stream(action)
        if action == "WatchRoutes":
            return self._act_as_gateway()
        if action not in AGENT_MESSAGES:
            return self._call(action, target)
        if action == "inventory":
            message = self._plausible.inventory(TARGET)
        else:
            kind = Report if action == "report" else Heartbeat
            message = self._plausible.message(kind.DESCRIPTOR)
        self._recent.append((action, self._spoiled(message)))
        target.send(**{action: message})
        return True

    def _add_agent(self):
        name = f"node{next(self._numbers)}"
        hello = Hello(node_name=name, node_key=KEY, inventory=self._plausible.inventory(name))
        self._recent.append(("hello", self._spoiled(hello)))
        agent = Agent(hello)
        if (has_joined := self._join(agent)) and hello.node_name:
            self._rig.agents.append(agent)
        else:
            agent.close()
        return has_joined

    def _call(self, name, target):
        request = self._plausible.message(METHODS[name].input_type)
        caller = groundwork.from_node(self._rig, target, name, request, self._rng)
        self._spoiled(request)
        if name == "SendSignal":
            self._rig.node_frames = [self._spoiled(Frame(signalled=1))]
        if name == "CreateReservation":  # With no node named, it could take the witness's GPU.
            request.node = request.node or TARGET
        if name == "ReadLog":
            chunks = [self._spoiled(SendLogRequest(data=b"output")), SendLogRequest(end=True)]
            self._rig.log_messages = lambda: chunks
        self._recent.append((name, request))
        is_endless = name.startswith(ENDLESS)
        try:
            reply = self._rig.rpc(name, caller=caller)(
                iter([request]) if KINDS.get(name) == "stream_unary" else request,
                timeout=0.03 if is_endless else self._patience,
            )
            if KINDS.get(name) == "unary_stream":
                deque(reply, maxlen=0)
        except grpc.RpcError as error:
            # An agent may break off a log.
            cut_short = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE)
            if is_endless and error.code() in cut_short:
                return True
            # A job's token ends with its attempt.
            if not (caller and error.code() == grpc.StatusCode.UNAUTHENTICATED):
                self._check_refusal(name, error)
            return False
        self._remember(name, reply)
        return True

    def _stream(self, name):
        """Both the client and the node send a likely first frame, and then any."""

        def any_frames():
            return [self._spoiled(self._plausible.message(Frame.DESCRIPTOR)) for _ in range(3)]

        made, task = self._plausible.made, {"task_id": "a", "command": ["a"]}
        target = self._rng.choice(
            ({"task": task}, {"task": {**task, "durable": {}}}, {"port": {"port": 1}})
        )
        workload = self._rng.choice([*made["running"], *made["workload"][-1:]] or ["a"])
        first = Frame(open={"workload": workload, **target})
        frames = [self._spoiled(first) if self._rng.random() < 0.5 else first, *any_frames()]
        self._rig.node_frames = [Frame(opened={}), *any_frames()]
        return self._send_all(name, frames)

    def _act_as_gateway(self):
        kind = GatewayReport.DESCRIPTOR
        reports = [self._spoiled(self._plausible.message(kind)) for _ in range(3)]
        is_accepted = self._send_all("WatchRoutes", reports)
        # A gateway that stayed would rightly hold up the replicas that leave.
        self._send_all(
            "WatchRoutes", [GatewayReport(gateway_id=reports[0].gateway_id, leaving=True)]
        )
        return is_accepted

    def _send_all(self, name, frames):
        self._recent.append((name, frames))
        try:
            deque(self._rig.rpc(name)(iter(frames), timeout=0.1), maxlen=0)
        except grpc.RpcError as error:
            if error.code() not in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE):
                self._check_refusal(name, error)
                return False
        return True

    def _check_refusal(self, what, error):
        if error.code() not in REFUSALS:
            raise oracle.Broken(f"{what} ended with {error.code().name}: {error.details()[:300]}")

    def _remember(self, name, reply):
        made = self._plausible.made
        if name == "Submit":
            for workload in reply.workloads[:3]:
                made["workload"].append(workload.id)
                made[WorkloadSpec.Kind.Name(workload.spec.kind).lower()].append(workload.id)
        elif name == "Resubmit":
            made["workload"].append(reply.id)
        elif name == "PutTree":
            made["tree"].append(reply.tree_id)
        elif name in ("CreateToken", "CreateApiKey"):
            made["token" if name == "CreateToken" else "key"].append(reply.token.id)
        elif name == "CreateReservation":
            made["reservation"].append(reply.reservation.id)
