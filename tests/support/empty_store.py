"""Creates the tables and views, with no records, in the engine directory given as the argument."""

import contextlib
import sys
from pathlib import Path

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.schema import views
from threadledger.storage.schema.derived_tables import recreate_tables
from threadledger.storage.schema.migrator import apply_migrations

with contextlib.closing(ClickHouseClient(Path(sys.argv[1]))) as store:
    store.open()
    apply_migrations(store)
    recreate_tables(store)
    views.publish_views(store)
