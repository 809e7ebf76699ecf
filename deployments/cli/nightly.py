"""`fraudflow retrain`, `promote`, `rollback`, `set-policy`, `accept` and `status`."""

import contextlib
import logging
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deployments.cli.options import (
    ThreadsOption,
    add_dataset_options,
    parse_model_names,
    resolve_output_directory,
)
from fraud_core.config.costs import CostConfig
from fraud_core.errors import FraudflowError, InputError

if TYPE_CHECKING:
    from fraud_core.nightly.promotion_manager import PromotionManager

logger = logging.getLogger(__name__)

Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the audit log.")]
Name = Annotated[str, typer.Argument(help="The model's name, which is its dataset's.")]


def register_commands(app: typer.Typer) -> None:
    app.command("retrain")(retrain)
    app.command("status")(show_status)
    app.command("promote")(promote_version)
    app.command("rollback")(roll_back_champion)
    app.command("set-policy")(set_policy)
    app.command("accept")(accept_days)


def _define_policy_option(name: str) -> Any:
    description = CostConfig.model_fields[name].description
    return typer.Option(metavar="VALUE", help=f"{description} `none` unsets it.")


@add_dataset_options
def retrain(
    data: Annotated[str, typer.Argument(help="A dataset file, a table, or ato-stream.")],
    options: dict[str, Any],
    models: Annotated[
        str,
        typer.Option(metavar="A,B", help="Challenge with this model. Default: the champion's."),
    ] = "",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Directory for decision.json and the history."),
    ] = None,
    accept_source: Annotated[
        bool,
        typer.Option(
            "--accept-source", help="This table replaces the champion's, although the rows differ."
        ),
    ] = False,
    threads: ThreadsOption = None,
) -> None:
    """Validate the new data, train a challenger, and promote it if it wins."""
    from deployments.cli.flow_runner import ensure_prefect_server, run_flow
    from fraud_core.data.describe import load_dataset

    dataset = load_dataset(data, **options)
    output_directory = resolve_output_directory(out)
    if out:  # A script must never read an earlier run's decision as this one's.
        (out / "decision.json").unlink(missing_ok=True)
    with ensure_prefect_server():
        from flows.retrain import retrain as retrain_flow

        run_flow(
            retrain_flow,
            data=dataset,
            models=parse_model_names(models),
            out=output_directory,
            accept_source=accept_source,
            threads=threads,
        )


def show_status(
    name: Annotated[str | None, typer.Argument(help="A model's name. Default: all.")] = None,
) -> None:
    """Show each champion and its recent history. Exits with 1 if a model needs attention."""
    from fraud_core.nightly.status import ModelStatus, list_model_names
    from fraud_core.report.formatting import sanitize_text

    _refresh_from_server(name)
    names = list_model_names()
    if name and name not in names:
        raise _build_unknown_model_error(name)
    statuses = [ModelStatus.load(model_name) for model_name in ([name] if name else names)]
    texts = ["\n".join(map(sanitize_text, status.format_lines())) for status in statuses]
    typer.echo(
        "\n\n".join(texts) or "No model has been retrained yet: try `fraudflow retrain ato-stream`."
    )
    raise typer.Exit(any(status.problem for status in statuses))


def promote_version(
    name: Name,
    version: Annotated[
        int | None, typer.Option(min=1, help="Promote this version, whatever the gate's result.")
    ] = None,
    reason: Reason = "",
) -> None:
    """Make the waiting challenger the champion."""
    with _manage_model(name) as manager:
        change = manager.promote_version(str(version) if version else None, reason)
        typer.echo(f"Version {change.version} is now the champion of {name}.")


def roll_back_champion(name: Name, reason: Reason = "") -> None:
    """Reject the champion, and restore the one before it."""
    with _manage_model(name) as manager:
        change = manager.roll_back(reason)
        typer.echo(
            f"Version {change.version} is the champion of {name} again, for {change.champion}."
        )


def set_policy(
    name: Name,
    threshold: Annotated[str | None, _define_policy_option("threshold")] = None,
    review_cost: Annotated[str | None, _define_policy_option("review_cost")] = None,
    decline_cost: Annotated[str | None, _define_policy_option("decline_cost")] = None,
    reviews_per_day: Annotated[str | None, _define_policy_option("reviews_per_day")] = None,
    reason: Reason = "",
) -> None:
    """Change the champion's threshold, costs or capacity, as a new version, without retraining."""
    from fraud_core.nightly.policy_changes import parse_policy_options
    from fraud_core.report.decision import describe_rule
    from fraud_core.report.formatting import sanitize_text

    texts = {
        "threshold": threshold,
        "review_cost": review_cost,
        "decline_cost": decline_cost,
        "reviews_per_day": reviews_per_day,
    }
    options = parse_policy_options(
        {k: None if text.lower() == "none" else text for k, text in texts.items() if text}
    )
    if not options:
        raise InputError("Give --threshold, --review-cost, --decline-cost or --reviews-per-day")
    with _manage_model(name) as manager:
        change = manager.set_policy(options, reason)
        typer.echo(f"{change.summary} It is now the champion of {name}.")
        typer.echo(sanitize_text(describe_rule(manager.load_version(change.version).policy)))


def accept_days(
    name: Name,
    days: Annotated[
        list[datetime] | None,
        typer.Argument(formats=["%Y-%m-%d"], help="Days to accept. Default: all quarantined ones."),
    ] = None,
    reason: Reason = "",
) -> None:
    """Accept quarantined days as valid, so that the next run trains on them."""
    from fraud_core.nightly.issues import describe_issues
    from fraud_core.report.formatting import sanitize_text

    with _manage_model(name) as manager:
        issues = manager.accept_issues([day.date() for day in days] if days else None, reason)
        for line in describe_issues(issues):
            typer.echo(f"Accepted {sanitize_text(line)}")


@contextlib.contextmanager
def _manage_model(name: str) -> Iterator["PromotionManager"]:
    """Lock the model `name`, and update its history page after the block."""
    from deployments.stack.environment import prepare_home
    from fraud_core.nightly.status import list_model_names
    from fraud_core.nightly.steward import steward_of
    from tasks.tracking.registry import MlflowRegistry
    from tasks.tracking.retrain_runs import update_history_page

    prepare_home()
    registry = MlflowRegistry(name)
    is_known = name in list_model_names() or registry.is_registered()
    if not is_known and not registry.shared_state.list_revisions():
        raise _build_unknown_model_error(name)
    with steward_of(registry) as manager:
        yield manager
        try:
            update_history_page(name)
        except OSError as error:  # Failing would invite a retry, and a second rollback.
            logger.warning(f"The history page is outdated until the next run: {error}")


def _refresh_from_server(name: str | None) -> None:
    """Fetch what workers with other homes have logged, if an MLflow server is configured."""
    from fraud_core.settings import get_settings
    from tasks.tracking import locations

    locations.log_tracking_location()
    settings = get_settings()
    uri = locations.get_external_tracking_uri() or settings.mlflow_server_url
    if not (uri or settings.mlflow_database_url):
        return
    from deployments.stack.servers import is_healthy

    # Checked first, because MLflow's client would retry for a minute.
    if uri and locations.is_http_url(uri) and not is_healthy(f"{uri}/health"):
        logger.warning("MLflow is unavailable, so the runs of other workers may be missing here.")
        return
    from tasks.tracking.registry import refresh_model_state
    from tasks.tracking.shared_state import list_shared_model_names

    try:
        for model_name in [name] if name else list_shared_model_names():
            refresh_model_state(model_name)
    except FraudflowError as error:
        logger.warning(f"The runs of other workers may be missing here: {error}")


def _build_unknown_model_error(name: str) -> InputError:
    return InputError(f"There is no model {name!r}: `fraudflow status` lists them")
