"""How tokens, events and checks are printed."""

from collections.abc import Iterable

from instance_manager.cli.output import formatting
from instance_manager.cli.output.render import print_table
from instance_manager.common.units import plural
from instance_manager.v1.cluster_pb2 import Event, Token
from instance_manager.v1.cluster_service_pb2 import CheckReply


def print_tokens(tokens: Iterable[Token]) -> None:
    rows = (
        (t.id, t.name, formatting.enum_field(t, "role"), formatting.timestamp(t.created_at))
        for t in tokens
    )
    print_table(("ID", "NAME", "ROLE", "CREATED"), rows)


def print_events(events: Iterable[Event]) -> None:
    rows = (
        (formatting.timestamp(e.at), e.actor, f"{e.kind} {e.name}", e.action, e.reason)
        for e in events
    )
    print_table(("WHEN", "WHO", "WHAT", "CHANGE", "WHY"), rows)


def print_check(reply: CheckReply) -> None:
    if reply.findings:
        rows = ((formatting.enum_field(f, "kind"), f.subject, f.detail) for f in reply.findings)
        print_table(("FINDING", "SUBJECT", "DETAIL"), rows)
        print()
    counts = (
        (reply.nodes, "node"),
        (reply.attempts, "attempt"),
        (reply.machines, "launched machine"),
    )
    verdict = plural(len(reply.findings), "finding") if reply.findings else "all agree"
    print(f"{', '.join(plural(*count) for count in counts)}: {verdict}")
