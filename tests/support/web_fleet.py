"""A real server with the web page, on a fleet that is only in its store."""

import contextlib
import time

from instance_manager import open_storage
from instance_manager.common.credentials import load_credentials
from instance_manager.common.paths import default_store
from tests.support.browser import url_of
from tests.support.processes import Site
from tests.support.world import World


@contextlib.contextmanager
def stored_fleet(folder, fill):
    """`fill` makes the nodes and their work in a `World`. No agent runs, so nothing ever ends."""
    with contextlib.closing(Site(folder, forks=True)) as site:
        site.data.mkdir()
        with open_storage(default_store(site.data)) as storage:
            world = World(storage)
            world.clock.now = time.time()  # A real server takes over from it.
            fill(world)
        (config := site.folder / "gim.yaml").write_text("{not_ready_after: 1h, lost_after: 1h}")
        site.daemon = site.server("--web", "127.0.0.1:0", "--config", config)
        site.url, site.viewer = url_of(site.daemon), site.token("wall-screen", "viewer")
        site.secret = load_credentials(site.viewer).token
        site.admin_secret = load_credentials(site.credentials).token
        yield site
