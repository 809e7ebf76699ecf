"""Detection of missed, failed and stalled retraining runs."""

from datetime import datetime, timedelta

from fraud_core.config.times import parse_duration_us
from fraud_core.errors import InputError
from fraud_core.nightly.audit_log import AuditLog, RetrainRecord
from fraud_core.nightly.cron import get_due_times
from fraud_core.nightly.schedules import load_schedule

GRACE_PERIOD = timedelta(hours=3)  # A run may take this long before it counts as missed.
MIN_EVALUATION_TIMEOUT = timedelta(days=3)  # A weekend may bring no new matured rows.


def find_problem(name: str, log: AuditLog, now: datetime) -> str | None:
    last = log.runs[-1] if log.runs else None
    schedule = load_schedule(name) or last
    if schedule and schedule.schedule:
        since = max(schedule.created_at, last.current_at) if last else schedule.created_at
        try:
            due, next_due = get_due_times(schedule.schedule, schedule.time_zone, since)
        except InputError as error:
            return f"{error}."
        if now > min(due + GRACE_PERIOD, next_due):
            return f"The run due at {due:%F %R} ({schedule.time_zone}) was missed."
    if log.unfinished_promotion:
        return "A change of champion is not finished: the next retrain or promote finishes it."
    if last and last.outcome == "failed":
        return f"The run of {last.day} failed."
    open_keys = {issue.key for issue in log.open_issues}
    if last and any(issue.key in open_keys for issue in last.new_issues):
        return f"The run of {last.day} found bad data: repair it, or `fraudflow accept {name}`."
    if last is None:
        return None
    # A model whose schedule was removed does not age.
    return _find_evaluation_timeout(
        log.runs, now if schedule and schedule.schedule else last.created_at
    )


def _find_evaluation_timeout(runs: list[RetrainRecord], now: datetime) -> str | None:
    """Return a problem if no run has reached the gate for longer than `max_champion_age`."""
    last = runs[-1]
    if last.gate:
        return None
    start = next((run for run in reversed(runs) if run.gate), runs[0])
    # `as_of` advances faster than the clock in a replay, and not at all if it is pinned.
    elapsed = max(last.as_of - start.as_of, now - start.created_at)
    timeout = timedelta(microseconds=parse_duration_us(last.max_champion_age))
    if elapsed <= max(timeout, MIN_EVALUATION_TIMEOUT):
        return None
    return (
        f"No challenger has been evaluated for {elapsed.days} days, and max_champion_age is "
        f"{last.max_champion_age}. The last run: {last.reason}"
    )
