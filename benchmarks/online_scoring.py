"""The CPU time of one event, and the size of the online state, for saved models of any family.

    python -m benchmarks.online_scoring OUT/models/* [--history FILE]

The table's last rows are scored one at a time, in process, after all earlier ones. By default the
table is the model's training source. `benchmarks.serving` measures the whole HTTP request.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from fraud_core.score import Scorer
from fraud_core.score.online import OnlineScorer
from fraud_core.score.results import DECISION

HEADER = [
    "Model",
    "Features",
    "Median",
    "99th percentile",
    "With reasons",
    "GB per million entities",
]


def measure_model(directory: Path, history: str | None, event_count: int) -> list[object]:
    scorer = Scorer.load(directory, history)
    rows = scorer.get_history().get_keyed_rows()
    online = OnlineScorer(scorer.bundle, rows.schema)
    online.add_history(rows[:-event_count])
    online.warm_up()
    milliseconds, is_flagged = np.empty(event_count), np.empty(event_count, bool)
    for index, record in enumerate(rows.tail(event_count).to_dicts()):
        start = time.process_time()
        result, _ = online.score_event(record)
        milliseconds[index] = 1000 * (time.process_time() - start)
        is_flagged[index] = result[DECISION] != "approve"
    with tempfile.TemporaryDirectory() as snapshot:
        online.save(Path(snapshot))
        byte_count = sum(path.stat().st_size for path in Path(snapshot).iterdir())
    entity_count = sum(rows[entity].n_unique() for entity in scorer.plan.entities)
    return [
        scorer.bundle.spec.name,
        len(scorer.plan.specs),
        *(f"{value:.2f} ms" for value in np.quantile(milliseconds, [0.5, 0.99])),
        f"{np.median(milliseconds[is_flagged]):.2f} ms" if is_flagged.any() else "",
        f"{byte_count / entity_count / 1000:.2f} ({len(rows) / entity_count:.1f} rows each)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--history")
    parser.add_argument("--events", type=int, default=2000)
    options = parser.parse_args()
    print_table(HEADER, [measure_model(m, options.history, options.events) for m in options.models])


if __name__ == "__main__":
    main()
