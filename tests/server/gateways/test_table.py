from instance_manager.server.gateways.table import SILENT_SECONDS, RoutingTable
from instance_manager.state.tables import Record


def advance(table, world):
    return table.advance(world.snapshot, world.clock.now)


def hosts(table, world, service):
    advance(table, world)
    return {each.address.partition(":")[0] for each in table.routes[service].endpoints}


def test_jobs_and_services_without_a_port_change_nothing(world):
    world.add_node("a")
    service, table = world.serve(port=True), RoutingTable()
    assert advance(table, world).routes == {service}
    version = table.version

    world.serve("worker")
    world.exit(world.submit(port=True))
    world.add_node("b")

    assert (any(advance(table, world)), table.version) == (False, version)
    world.cancel(service)
    assert table.update_for(advance(table, world)).removed_routes == [service]
    assert table.version == version + 1


def test_a_silent_nodes_replica_stays_a_while_and_for_longer_if_there_is_no_other(world):
    world.add_node("a")
    alone = world.serve("alone", port=True)
    world.add_node("b")
    both, table = world.serve(port=True, replicas=2, max_replicas_per_node=1), RoutingTable()
    world.silent.add("a")
    world.loop.hung_up("a")
    world.advance(1)

    assert hosts(table, world, both) == {"a", "b"}
    world.advance(SILENT_SECONDS)
    assert (hosts(table, world, both), hosts(table, world, alone)) == ({"b"}, {"a"})
    world.silent.clear()
    world.advance(1)
    assert hosts(table, world, both) == {"a", "b"}
    world.silent.add("a")
    world.advance(130)
    assert hosts(table, world, alone) == {"b"}


def test_a_route_says_why_it_has_no_endpoint_until_its_service_changes(world):
    service, table = world.serve(port=True), RoutingTable()
    advance(table, world)
    (record,) = table.unexplained(())

    table.explain(service, Record("no node has joined", record.version))
    assert advance(table, world).routes == {service}
    assert (table.routes[service].reason, table.unexplained(())) == ("no node has joined", [])
    world.scale(service, 0)
    advance(table, world)
    assert table.routes[service].reason == "it is scaled to zero"


def test_a_table_that_was_paused_catches_up_and_sees_a_service_gain_a_port(world):
    ended, plain, table = world.serve("ended", port=True), world.serve("plain"), RoutingTable()
    advance(table, world)
    world.serve("plain", port=True)
    assert advance(table, world).routes == {plain}

    table.pause()
    world.cancel(ended)
    new = world.serve("new", port=True)

    assert (advance(table, world).routes, set(table.routes)) == ({ended, new}, {plain, new})
