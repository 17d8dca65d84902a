"""The ledger must hold each charge once, whatever has failed."""

import math

from instance_manager.state import tables
from instance_manager.state.ledger.pages import unpack


def ledger_errors(world):
    def values(table):
        return [table.decode(*entry).value for entry in world.store.tables[table.name].values()]

    pages = values(tables.LEDGER_INBOX) + values(tables.LEDGER_PAGES)
    spans = (span for page in pages for span in unpack(page))
    listed = sum(held for (*_, is_machines), _, _, held, *_ in spans if not is_machines)
    charged = sum(account.gpu_seconds for account in values(tables.USAGE))
    if not math.isclose(listed, charged):
        yield f"the ledger lists {listed} GPU-seconds, but the accounts have {charged}"
