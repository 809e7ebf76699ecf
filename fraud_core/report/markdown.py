"""The leaderboard in Markdown, for Prefect's run page and MLflow's."""

from collections.abc import Iterable, Sequence

from fraud_core.comparison import MAIN_METRICS, Comparison
from fraud_core.diagnostics import Diagnostic
from fraud_core.report import decision, leaderboard, no_prior_fraud, summary
from fraud_core.report.formatting import METRICS, UNDEFINED, escape_markdown, format_estimate


def render_leaderboard_markdown(comparison: Comparison) -> str:
    metrics = [*MAIN_METRICS, *no_prior_fraud.list_metrics(comparison)]
    rows = [
        [
            f"**{title}** (recommended)" if result.name == comparison.recommended else title,
            *(format_estimate(result.metrics.get(key), METRICS[key].formatter) for key in metrics),
            leaderboard.format_times(comparison, result.name)[0],
        ]
        for result in leaderboard.rank_results(comparison)
        for title in [escape_markdown(result.title)]
    ]
    rows += [
        [f"Published: {escape_markdown(system)}", *values, UNDEFINED]
        for system, values in leaderboard.format_published_results(comparison, metrics).items()
    ]
    suffix = " (hindsight data)" if comparison.dataset.hindsight else ""
    recommended = escape_markdown(comparison.results[comparison.recommended].title)
    sentences = [summary.describe_selection(comparison), *summary.describe_ranking(comparison)]
    parts = [
        f"## {escape_markdown(comparison.dataset.name)}{suffix}",
        f"**Recommended: {recommended}.** {escape_markdown(' '.join(sentences))}",
        f"**Decision rule:** {escape_markdown(decision.describe_rule(comparison.policy))}",
        render_markdown_table(["Model", *(METRICS[key].title for key in metrics), "Fit"], rows),
        f"{summary.describe_test_set(comparison)}. Brackets hold 95% intervals.",
        render_markdown_diagnostics(summary.collect_diagnostics(comparison)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def render_markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of values that are already Markdown. Later columns are right-aligned."""
    alignment = ["---", *["---:"] * (len(headings) - 1)]
    rows = [headings, alignment, *rows]
    return "\n".join(f"| {' | '.join(values)} |" for values in rows)


def render_markdown_diagnostics(diagnostics: Iterable[Diagnostic]) -> str:
    return "\n".join(
        f"- {'**Warning:**' if diagnostic.is_warning else 'Note:'} "
        + escape_markdown(diagnostic.text)
        for diagnostic in diagnostics
    )
