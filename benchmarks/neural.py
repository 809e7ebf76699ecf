"""The neural models beside `xgboost` on the Handbook's week and on ccfraud.

python -m benchmarks.neural
"""

from benchmarks.common import create_temporary_store, load_handbook_dataset, print_table
from benchmarks.reproduce_article import format_difference
from fraud_core.benchmark import benchmark
from fraud_core.data.describe import load_dataset

MODELS = ("xgboost", "gru", "tab_transformer", "ft_transformer", "ensemble")


def main() -> None:
    lines = []
    for dataset in (load_handbook_dataset(), load_dataset("fdb:ccfraud")):
        with create_temporary_store() as store:
            comparison = benchmark(dataset, MODELS, store=store)
        for name, model in comparison.models.items():
            metrics = comparison.results[name].metrics
            lines.append(
                [
                    dataset.name,
                    f"`{name}`" + (" (recommended)" if name == comparison.recommended else ""),
                    f"{metrics['auroc'].value:.3f}",
                    f"{metrics['average_precision'].value:.3f}",
                    ""
                    if name == "xgboost"
                    else format_difference(comparison.difference(name, "xgboost")),
                    f"{model.fit_seconds:.1f}",
                ]
            )
        lines += [[dataset.name, f"`{m.name}`", "", "", m.reason, ""] for m in comparison.skipped]
    print_table(["Data", "Model", "AUROC", "AP", "AP over `xgboost`", "Fit, s"], lines)


if __name__ == "__main__":
    main()
