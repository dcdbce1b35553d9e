"""Runs the committed dashboards' queries as Grafana and its ClickHouse plugin (4.20) would send them."""

import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import quote

import httpx

from tests.support.server import ROOT

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "dashboards/json").glob("*.json"))}
[_GROUP] = json.loads((ROOT / "dashboards/provisioning/alerting/threadledger.json").read_text())["groups"]
ALERTS = {rule["uid"].removeprefix("threadledger-"): rule for rule in _GROUP["rules"]}

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_INTERVALS = (30, 60, 120, 300, 600, 900, 1200, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)


def parse_duration(text):
    return int(text[:-1]) * _SECONDS[text[-1]]


class Reader:
    """A ClickHouse user, in the data source's default database."""

    def __init__(self, clickhouse, user="grafana", database="threadledger_views"):
        params = {"user": user, "database": database, "default_format": "JSON"}
        self.http = httpx.Client(base_url=clickhouse.url, params=params, timeout=120, trust_env=False)

    def post(self, sql):
        return self.http.post("/", content=sql)

    def execute_query(self, sql):
        response = self.post(sql)
        assert response.status_code == 200, f"{response.text[:1500]}\n{sql}"
        return json.loads(response.content, parse_float=Decimal) if response.content else None

    def query_rows(self, sql):
        return self.execute_query(sql)["data"]

    def query_value(self, sql):
        [row] = self.query_rows(sql)
        [value] = row.values()
        return value


def expand_macros(sql, since, until, variables=None, interval=3600):
    """Expand macros and percent-encoded variables. Any other variable format is unsafe, and fails the assertion."""
    sql = re.sub(r"\$\{(\w+):percentencode}", lambda match: quote(variables[match[1]], safe=""), sql)
    for macro, timestamp in (("$__fromTime_ms", since), ("$__toTime_ms", until)):
        sql = sql.replace(macro, f"fromUnixTimestamp64Milli({round(timestamp.timestamp() * 1000)})")
    sql = re.sub(r"\$__timeInterval\((\w+)\)", rf"toStartOfInterval(toDateTime(\1), INTERVAL {interval} second)", sql)
    assert not re.search(r"\$|\[\[", sql), sql
    return sql


class Dashboard:
    """A dashboard as Grafana opens it, with the variables that its URL sets."""

    def __init__(self, reader, name, since=None, until=None, **url_variables):
        self.reader, self.json, self.variables = reader, DASHBOARDS[name], {}
        self.until = until or datetime.now(UTC)
        self.since = since or self.until - timedelta(
            seconds=parse_duration(self.json["time"]["from"].removeprefix("now-"))
        )
        self.panels = {panel["title"]: panel for panel in self.json["panels"]}
        self.queries = {}
        for variable in self.json["templating"]["list"]:
            name, options = variable["name"], [""]
            if variable["type"] == "query":
                sql = self.queries[f"${name}"] = expand_macros(
                    variable["query"], self.since, self.until, self.variables
                )
                options = [next(iter(row.values())) for row in reader.query_rows(sql)] or [""]
            self.variables[name] = url_variables.get(name, variable.get("allValue", options[0]))
        for title, panel in self.panels.items():
            [target] = panel["targets"]
            self.queries[title] = expand_macros(
                target["rawSql"], self.since, self.until, self.variables, self._choose_interval(panel)
            )

    def _choose_interval(self, panel):
        ideal_seconds = (self.until - self.since).total_seconds() / panel.get("maxDataPoints", 1000)
        return max(
            min(_INTERVALS, key=lambda interval: abs(interval - ideal_seconds)),
            parse_duration(panel.get("interval", "1s")),
        )

    def query_rows(self, title):
        return self.reader.query_rows(self.queries[title])

    def query_number(self, title):
        return self.reader.query_value(self.queries[title])

    def sum_series(self, title):
        """Return the sum of each series of a chart."""
        sums = {}
        for row in self.query_rows(title):
            sums[row["series"]] = sums.get(row["series"], 0) + row["value"]
        return sums


def build_alert_sql(name, now):
    query = ALERTS[name]["data"][0]
    return expand_macros(query["model"]["rawSql"], now - timedelta(seconds=query["relativeTimeRange"]["from"]), now)


def get_firing_alerts(reader, name, now):
    """Return the labels of each alert instance that exceeds the rule's threshold."""
    [condition] = ALERTS[name]["data"][1]["model"]["conditions"]
    assert condition["evaluator"]["type"] == "gt"
    rows = [list(row.values()) for row in reader.query_rows(build_alert_sql(name, now))]
    return {tuple(labels) for *labels, value in rows if value > condition["evaluator"]["params"][0]}
