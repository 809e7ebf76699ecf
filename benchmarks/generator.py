"""Our takeover generator beside the article's data listing, for 500,000 rows."""

import statistics
import time

from benchmarks.common import print_table, run_baseline
from fraud_core.data import ato
from fraud_core.data.sources.ato_article import add_lookahead_columns

N_ROWS = 500_000


def main() -> None:
    baseline = run_baseline("time_article.py", "--until", "data")["data"]
    generating, deriving = [], []
    for seed in range(5):
        start = time.perf_counter()
        rows = ato.generate(N_ROWS, seed)
        generating.append(time.perf_counter() - start)
        add_lookahead_columns(rows)
        deriving.append(time.perf_counter() - start)
    seconds = {
        "The article's listing: rows, derived columns and summary": baseline,
        "`ato.generate`, median of 5": statistics.median(generating),
        "The same with the derived columns": statistics.median(deriving),
    }
    print_table(
        [f"{N_ROWS:,} rows", "Seconds", "Times faster"],
        [[name, f"{taken:.2f}", f"{baseline / taken:.0f}"] for name, taken in seconds.items()],
    )


if __name__ == "__main__":
    main()
