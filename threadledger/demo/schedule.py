"""The schedule of threads. A day's records depend only on its date and the seed, so sending them is idempotent."""

import random
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta

from threadledger.demo import agents, scenarios
from threadledger.demo.incidents import INCIDENTS, Incident
from threadledger.demo.trace_builder import SECOND_NS, TraceBuilder

_HOURLY_WEIGHTS = (1, 1, 1, 1, 1, 2, 3, 6, 10, 14, 15, 13, 11, 13, 14, 13, 11, 9, 9, 10, 8, 5, 3, 2)
_THREAD_COUNTS_BY_WEEKDAY = (40, 35, 33, 32, 29, 16, 19)
_FIRST_INCIDENT_NUMBER, FIRST_LIVE_NUMBER = 80, 90  # ticket numbers range from 0 to 99 each day
_THREAD_ID_PREFIXES = {agents.ADVISOR: "chat", agents.REVIEWER: "review", agents.TRANSLATOR: "job"}


def create_builder(seed: int, day: date, ticket_number: int, agent: agents.AgentProfile, hour: float) -> TraceBuilder:
    rng = random.Random(f"{seed}/{day}/{ticket_number}")
    thread_id = f"{_THREAD_ID_PREFIXES.get(agent, 'ticket')}-{day:%m%d}{ticket_number:02}" + (
        f"-{seed}" if seed else ""
    )
    user = {
        agents.BILLING: f"account-{100 + int(rng.expovariate(1 / 8))}",
        agents.REVIEWER: "scheduler",
        agents.TRANSLATOR: f"editor-{rng.randint(1, 2)}",
    }.get(agent, f"customer-{1000 + int(rng.expovariate(1 / 90))}")
    midnight = int(datetime.combine(day, time(), UTC).timestamp())
    return TraceBuilder(thread_id, agent, user, midnight * SECOND_NS + int(hour * 3600 * SECOND_NS), rng)


def generate_daily_threads(seed: int, day: date, now: datetime) -> Iterator[TraceBuilder]:
    """Yield the threads of `day` that ended by `now`."""
    rng = random.Random(f"{seed}/{day}")
    thread_count = round(_THREAD_COUNTS_BY_WEEKDAY[day.weekday()] * rng.uniform(0.85, 1.15))
    hours = sorted(hour + rng.random() for hour in rng.choices(range(24), _HOURLY_WEIGHTS, k=thread_count))
    selected_scenarios = rng.choices(
        scenarios.DAYTIME_SCENARIOS, [weight for *_, weight in scenarios.DAYTIME_SCENARIOS], k=thread_count
    )
    for ticket_number, ((scenario, agent, _), hour) in enumerate(
        zip([(scenarios.simulate_nightly_review, agents.REVIEWER, 0), *selected_scenarios], [2.0, *hours], strict=True)
    ):
        builder = create_builder(seed, day, ticket_number, agent, hour)
        scenario(builder)
        if builder.clock_ns <= now.timestamp() * SECOND_NS:
            yield builder


def generate_incidents(seed: int, now: datetime) -> Iterator[tuple[Incident, TraceBuilder, object]]:
    """Yield each incident with its builder and the return value of its scenario."""
    for ticket_number, incident in enumerate(INCIDENTS, _FIRST_INCIDENT_NUMBER):
        builder = create_builder(
            seed, now.date() - timedelta(incident.days_ago), ticket_number, incident.agent, incident.hour
        )
        yield incident, builder, incident.scenario(builder)
