"""The generated files."""

import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import alerts, cost, governance, pipeline, thread, tools


def generate_files() -> dict[str, str]:
    """Return the text of each generated file, keyed by its path relative to this directory."""
    dashboards = [module.build_dashboard() for module in (cost, thread, tools, governance, pipeline)]
    files: dict[str, object] = {
        f"json/{str(dashboard.uid).removeprefix('threadledger-')}.json": dashboard for dashboard in dashboards
    }
    files["provisioning/alerting/threadledger.json"] = alerts.build_provisioning(dashboards)
    return {name: json.dumps(value, cls=JSONEncoder, indent=2, sort_keys=True) + "\n" for name, value in files.items()}
