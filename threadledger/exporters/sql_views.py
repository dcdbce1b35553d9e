"""Publishes the views for SQL clients such as Grafana."""

import logging

from threadledger.common.component import PeriodicComponent
from threadledger.pipeline.pipeline import Pipeline
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ClickHouseError, ErrorCode
from threadledger.storage.schema import views

log = logging.getLogger(__name__)


class ViewPublisher(PeriodicComponent):
    """Runs in the background, so that a ClickHouse user without the right to create views can still store records."""

    def __init__(self, client: ClickHouseClient, pipeline: Pipeline) -> None:
        super().__init__("views", interval_seconds=600.0)
        self._client, self._pipeline = client, pipeline
        self._is_published: bool | None = None

    def run_once(self) -> None:
        if not self._pipeline.is_coordinator:
            return
        try:
            views.publish_views(self._client)
        except ClickHouseError as error:
            if error.code != ErrorCode.ACCESS_DENIED:
                raise
            if self._is_published is not False:
                names = " and ".join(self._client.database + suffix for suffix in views.VIEWS_BY_DATABASE_SUFFIX)
                log.warning("no SQL views for Grafana: the ClickHouse user needs rights on the databases %s", names)
            self._is_published = False
        else:
            self._is_published = True

    def get_status(self) -> dict[str, bool]:
        return {"views_published": bool(self._is_published)} if self._pipeline.is_coordinator else {}
