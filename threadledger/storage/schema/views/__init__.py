"""The documented SQL views. docs/sql.md describes them.

They run with the privileges of the reader, and deploy/readers.sql grants the columns that they read. With the
privileges of the definer, ClickHouse 26.10 and later would scan entire tables, and earlier versions could reveal what a
row policy hides: https://github.com/ClickHouse/ClickHouse/pull/112847
"""

import xxhash

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literals
from threadledger.storage.schema.derived_tables import SCHEMA_FINGERPRINT
from threadledger.storage.schema.views import content, totals

VIEWS_BY_DATABASE_SUFFIX = {"_views": totals.VIEWS, "_content": content.VIEWS}

# A thread's rows never span partitions, and in a cluster a subquery must read every shard. A reader's session lacks the
# settings for both.
_SETTINGS = "SETTINGS do_not_merge_across_partitions_select_final = 1, distributed_product_mode = 'global'"
_VIEWS_FINGERPRINT = xxhash.xxh3_64_hexdigest(repr((VIEWS_BY_DATABASE_SUFFIX, _SETTINGS, SCHEMA_FINGERPRINT)).encode())


def publish_views(client: ClickHouseClient) -> None:
    """Create the views that are missing or outdated. Grants and row policies refer to names, so they are unaffected."""
    databases = {client.database + suffix: views for suffix, views in VIEWS_BY_DATABASE_SUFFIX.items()}
    current_views = client.query_frame(
        f"SELECT database, name FROM system.tables WHERE database IN ({format_literals(databases)}) AND "
        f"comment = '{_VIEWS_FINGERPRINT}'"
    ).rows()
    for database, views in databases.items():
        if missing_names := [name for name in views if (database, name) not in current_views]:
            client.create_database(database)
        for name in missing_names:
            select_sql = views[name].replace("{database}", f"`{client.database}`")
            client.replace_view(database, name, f"SELECT * FROM ({select_sql}) {_SETTINGS}", _VIEWS_FINGERPRINT)
