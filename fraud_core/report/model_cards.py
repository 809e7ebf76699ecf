"""Model cards: the same fields for the report and, in Markdown, for the registry."""

import shlex
import textwrap
from collections.abc import Mapping

from fraud_core.comparison import Comparison
from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.section import is_table_valued
from fraud_core.data.dataset_file import format_dataset_file
from fraud_core.data.describe import BUILT_IN_DATASETS
from fraud_core.report import costs, decision, leaderboard, no_prior_fraud, summary
from fraud_core.report.formatting import METRICS, escape_markdown, format_estimate, sanitize_text
from fraud_core.report.markdown import render_markdown_table
from fraud_core.utils.cache_keys import get_code_version

MAX_CHARACTERS = 5000  # The most that MLflow's registry holds as a description.
_CALIBRATIONS = {"platt": "Platt scaling of the log-odds", "isotonic": "Isotonic map of the rank"}
_CARD_METRICS = (
    *("average_precision", "average_precision_no_prior_fraud", "auroc", "auroc_no_prior_fraud"),
    *("recall_at_1pct_fpr", "recall_at_01pct_fpr", "mean_ratio", "brier_skill", "log_loss"),
)
INTENDED_USE = (
    "Ranking and pricing the fraud risk of rows like those it was trained on, as one input to a "
    "decision that a person can review."
)
LIMITS = (
    "It knows only the fraud that was labelled in this data, and it ages as fraud changes. Other "
    "products, markets or periods need a new run. Errors can fall unevenly on groups of people."
)


def describe_run(comparison: Comparison) -> dict[str, str]:
    """Return the fields that are common to every model of the run."""
    dataset, prepared = comparison.dataset, comparison.prepared
    audited = ", ".join(comparison.segments)
    return {
        "Data": f"{dataset.name}, {len(prepared.frame):,} rows",
        "Data digest": _truncate_digest(prepared.digest),
        "Licence of the data": dataset.licence or "Not stated: set `licence`.",
        "Split": f"{prepared.split.strategy.capitalize()}: {summary.describe_test_set(comparison)}",
        **decision.describe_dates(comparison),
        "Currency": decision.describe_currency(comparison.policy, prepared),
        **(
            {"No prior fraud": no_prior_fraud.describe_rows(comparison)}
            if comparison.no_prior_fraud
            else {}
        ),
        "Columns read": f"{len(prepared.plan.columns):,}",
        "Features from time and history": f"{len(prepared.plan.features):,}",
        "Fairness": f"Errors audited by {audited}." if audited else "Not audited: set `protected`.",
        "Intended use": "Reproducing published figures only."
        if dataset.hindsight
        else INTENDED_USE,
        "Limits": LIMITS,
        "Code digest": _truncate_digest(get_code_version()),
    }


def describe_model(comparison: Comparison, name: str) -> dict[str, str]:
    model = comparison.models[name]
    fit, score = leaderboard.format_times(comparison, name)
    fields = {
        "Decision rule": decision.describe_rule(model.policy),
        "Calibration": f"{_CALIBRATIONS[model.calibration.method]}, fitted on out-of-fold scores",
        "Fraud money caught": costs.format_money_recall(comparison.outcomes[name])
        if model.policy.amount
        else "",
        "Units of the policy": " ".join(costs.describe_units(model.policy)),
        "Time": f"{fit} to fit, {score} to score the test rows",
        "Fitted parameters": _format_parameters(model.facts),
        "Settings": _format_parameters(model.settings),
    }
    return {title: text for title, text in fields.items() if text}


def format_repeat_command(comparison: Comparison, command: str = "benchmark") -> str:
    """Return the command that repeats the run, without any password or token.

    If a key has no command-line option, the text of a dataset file precedes the command.
    """
    dataset = comparison.dataset
    built_in = next(
        (name for name, each in BUILT_IN_DATASETS.items() if each.source == dataset.source), None
    )
    implied = BUILT_IN_DATASETS[built_in].model_dump(mode="json") if built_in else {}
    options = dataset.model_dump(mode="json", exclude_defaults=True, exclude={"licence"})
    data, lines = built_in or options["source"], []
    options = {
        k: value for k, value in options.items() if k != "source" and value != implied.get(k)
    }
    if any(
        is_table_valued(DatasetConfig.model_fields[key].annotation) or "\n" in str(value)
        for key, value in options.items()
    ):
        data, options = "dataset.toml", {}
        lines = [f"# {data}", *format_dataset_file(dataset).splitlines(), ""]
    specs = [model.spec for model in comparison.models.values()]
    options["models"] = [f"{spec.family}:{spec.preset}".removesuffix(":default") for spec in specs]
    if seed := comparison.models[comparison.recommended].seed:
        options["seed"] = seed
    words = ["fraudflow", command, data]
    for key, value in options.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        words += [f"--{key.replace('_', '-')}", *[text] * (value is not True)]
    return "\n".join(map(sanitize_text, [*lines, shlex.join(words)]))


def render_model_card(
    comparison: Comparison, name: str, introduction: str | None = None, command: str = "benchmark"
) -> str:
    """Return a model's card in Markdown, short enough to be its description in the registry.

    `introduction` replaces the opening sentence, and `command` names the one that made the model.
    """
    result = comparison.results[name]
    rows = [
        [METRICS[key].title, format_estimate(result.metrics[key], METRICS[key].formatter)]
        for key in _CARD_METRICS
        if key in result.metrics
    ]
    warnings = [
        diagnostic.text
        for diagnostic in summary.collect_diagnostics(comparison)
        if diagnostic.is_warning
    ]
    lines = [
        f"## {escape_markdown(result.title)} on {escape_markdown(comparison.dataset.name)}\n",
        *([f"**{summary.LOOKAHEAD_WARNING}**\n"] if comparison.dataset.hindsight else []),
        f"{escape_markdown(introduction or _describe_recommendation(comparison, name))}\n",
        render_markdown_table(["On test rows", "Value (95% interval)"], rows) + "\n",
        *_format_bullets(describe_run(comparison) | describe_model(comparison, name)),
        "\nTo repeat the run:\n",
        textwrap.indent(format_repeat_command(comparison, command), "    ") + "\n",
        *(
            f"- **Warning:** {escape_markdown(text)}"
            for text in warnings
            if text != summary.LOOKAHEAD_WARNING
        ),
    ]
    card, footer = "\n".join(lines) + "\n", "\n\nThe run's report has the rest.\n"
    if len(card) <= MAX_CHARACTERS:
        return card
    return card[: MAX_CHARACTERS - len(footer)].rpartition("\n")[0] + footer


def _describe_recommendation(comparison: Comparison, name: str) -> str:
    if name == comparison.recommended:
        return f"Recommended. {summary.describe_selection(comparison)}"
    return f"The run recommends {comparison.results[comparison.recommended].title} instead."


def _format_bullets(fields: Mapping[str, str]) -> list[str]:
    return [f"- **{title}:** {escape_markdown(text)}" for title, text in fields.items()]


def _format_parameters(values: Mapping[str, object]) -> str:
    return ", ".join(
        f"{key} = {value:.4g}" if isinstance(value, float) else f"{key} = {value}"
        for key, value in values.items()
        if value is not None
    )


def _truncate_digest(digest: str) -> str:
    """Return the start of a digest: too short to be redacted as a card number."""
    return digest[:11]
