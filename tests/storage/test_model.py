"""Random operations give the same results as a simple model, and as Ray's own store."""

import itertools
import random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from gim_storage import ABSENT, EntryAt, NoResetSince, StoreAt, TableUnchanged, TooFarBehind, Write
from gim_storage.backup import restore_backup, write_backup
from tests.support.slow import slow, slow_on_redis

FEED_COMMITS = 4
TABLES = st.sampled_from("ab")
KEYS = st.sampled_from("xyz")
# These are the default characters. Hypothesis takes seconds to find them by trying UTF-8 on each.
TEXTS = st.text(st.characters(exclude_categories=["Cs"]), max_size=3)
WRITES = st.builds(Write, TABLES, KEYS, st.none() | st.binary(max_size=3) | TEXTS)


class Model(RuleBasedStateMachine):
    """The model is the list of all commits; everything else is worked out from it."""

    def __init__(self, new_storage, paths):
        super().__init__()
        self.new_storage, self.paths = new_storage, paths
        self.store = new_storage(feed_commits=FEED_COMMITS)
        self.log = {0: {}}
        self.reset_at = 0

    def teardown(self):
        self.store.close()

    @property
    def version(self):
        return max(self.log)

    def versions(self):
        return st.sampled_from([*sorted(self.log, reverse=True), ABSENT, self.version + 1])

    def entries(self, table):
        latest = {
            key: (value, version)
            for version, writes in self.log.items()
            for (name, key), value in writes.items()
            if name == table
        }
        return {key: entry for key, entry in latest.items() if entry[0] is not None}

    def holds(self, condition):
        match condition:
            case EntryAt(table, key, version):
                return self.entries(table).get(key, (None, ABSENT))[1] == version
            case StoreAt(version):
                return version == self.version
            case NoResetSince(version):
                return version in self.log and version >= self.reset_at
            case TableUnchanged(table, since):
                written = {name for v in self.log if v > since for name, _ in self.log[v]}
                return self.holds(NoResetSince(since)) and table not in written

    @rule(writes=st.lists(WRITES, max_size=4))
    def commit(self, writes, conditions=()):
        failed = tuple(condition for condition in conditions if not self.holds(condition))
        if not failed:
            self.log[self.version + 1] = {(table, key): value for table, key, value in writes}
        assert self.store.commit(writes, conditions) == (not failed, self.version, failed)

    @rule(writes=st.lists(WRITES, max_size=2), data=st.data())
    def commit_on_conditions(self, writes, data):
        condition = st.one_of(
            st.builds(EntryAt, TABLES, KEYS, self.versions()),
            st.builds(TableUnchanged, TABLES, self.versions()),
            st.builds(StoreAt, self.versions()),
            st.builds(NoResetSince, self.versions()),
        )
        self.commit(writes, data.draw(st.lists(condition, min_size=1, max_size=3)))

    @rule(table=TABLES, keys=st.sets(KEYS))
    def read_some_keys(self, table, keys):
        expected = {key: entry for key, entry in self.entries(table).items() if key in keys}
        assert self.store.read({table: keys}) == ({table: expected}, self.version)

    @rule(tables=st.none() | st.sets(TABLES), data=st.data())
    def follow_the_feed(self, tables, data):
        since = data.draw(self.versions())
        if not self.holds(NoResetSince(since)) or self.version - since > FEED_COMMITS:
            with pytest.raises(TooFarBehind):
                self.store.changes(since, tables=tables)
            return
        expected = [
            (version, table, key, value)
            for version, writes in self.log.items()
            for (table, key), value in writes.items()
            if version > since and (tables is None or table in tables)
        ]
        assert self.store.changes(since, tables=tables) == (expected, self.version)

    @rule()
    def move_to_a_new_store(self):
        path = next(self.paths)
        write_backup(self.store, path)
        self.store.close()
        self.store = self.new_storage(feed_commits=FEED_COMMITS)
        self.reset_at = restore_backup(path, self.store).version
        assert self.reset_at > self.version
        self.log[self.reset_at] = {}

    @invariant()
    def holds_what_the_model_holds(self):
        expected = {table: self.entries(table) for table in "ab"}
        assert self.store.read({"a": None, "b": None}) == (expected, self.version)


@pytest.mark.parametrize("examples", [4, slow(12)])
def test_random_operations_agree_with_the_model(new_storage, tmp_path, examples):
    paths = (tmp_path / f"backup-{number}" for number in itertools.count())
    quick = settings(
        max_examples=examples,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Model(new_storage, paths), settings=quick)


def random_call(rng, version):
    table, keys = rng.choice("ab"), rng.sample("wxyz", rng.randrange(4))
    values = [b"", b"bytes", "", "text"]

    def expected():
        return rng.choice([None, None, ABSENT, 0, version, version - 1, version - 2])

    mutation = {key: rng.choice(values) for key in keys}
    deletion = rng.sample("wxyz", rng.randrange(3))
    conditions = (expected(), expected(), rng.random() < 0.2)
    return rng.choice(
        [
            ("batch_update", table, mutation or None, deletion or None, expected()),
            ("update", table, rng.choice("wxyz"), rng.choice(values), *conditions),
            ("get", table, keys),
            ("get_all", table),
            ("get_version",),
        ]
    )


@pytest.mark.ray
@slow_on_redis
def test_random_operations_agree_with_rays_store(storage):
    from ray.autoscaler.v2.instance_manager.storage import InMemoryStorage

    rays, rng = InMemoryStorage(), random.Random(1)
    for _ in range(2000):
        method, *arguments = call = random_call(rng, rays.get_version())
        assert getattr(storage, method)(*arguments) == getattr(rays, method)(*arguments), call
    assert rays.get_version() > 200
