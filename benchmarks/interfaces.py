"""Each feature through each interface, on tables of each shape, from a CSV file.

    python -m benchmarks.interfaces [SHAPE ...] [--models xgboost]

Nothing trained is reused. The last tenth of a table is scored, with the rest as its history.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import mlflow.pyfunc

from benchmarks.common import (
    format_median_ms,
    measure_seconds,
    print_table,
    serve_model,
    write_dataset_file,
)
from benchmarks.shapes import ROLES, SHAPES, Shape
from fraud_core.benchmark import benchmark
from fraud_core.data.describe import load_dataset
from fraud_core.report.files import write_results
from fraud_core.store import Store
from tests.support.stack import Stack, Terminal, run_test_stack

SINGLE_ROW_COUNT = 30


def time_command(terminal: Terminal, *arguments: object) -> str:
    shutil.rmtree(terminal.home / "cache" / "store", ignore_errors=True)
    return f"{measure_seconds(lambda: terminal.run(*arguments).check_returncode()):.1f} s"


def measure_interfaces(
    shape: Shape, models: str, directory: Path, terminal: Terminal, stack: Stack
) -> Iterator[tuple[str, str]]:
    table = shape.generate(shape.row_count)
    history, new = table.head(-len(table) // 10), table.tail(len(table) // 10).drop("fraud")
    history.write_csv(source := directory / "history.csv")
    new.write_csv(rows := directory / "new.csv")
    dataset_options = {"name": directory.name, "source": str(source), **ROLES}
    file, output_directory = (
        write_dataset_file(directory / "table.toml", dataset_options),
        directory / "out",
    )
    model, scored = output_directory / "models" / "xgboost", directory / "scored.csv"

    def run_library() -> None:
        store = Store(directory / "store")
        write_results(benchmark(load_dataset(file), models.split(","), store=store), directory)

    def time_deployment(name: str, **parameters: object) -> str:
        shutil.rmtree(stack.home / "cache" / "store", ignore_errors=True)
        seconds = measure_seconds(
            lambda: stack.wait_for_state(stack.start_run(name, **parameters), "COMPLETED")
        )
        return f"{seconds:.1f} s"

    yield "Rows, columns", f"{len(table):,}, {table.width}"
    yield "Inspect: command", time_command(terminal, "fraudflow", "inspect", file)
    yield "Benchmark: library", f"{measure_seconds(run_library):.1f} s"
    options = ("--models", models, "--out", output_directory)
    yield "Benchmark: command", time_command(terminal, "fraudflow", "benchmark", file, *options)
    parameters = {"datasets": [str(file)], "models": models.split(",")}
    yield "Benchmark: deployment", time_deployment("benchmark/quick", **parameters)
    options = ("--as-of", new["paid_at"][0].isoformat())
    yield "Retrain: command", time_command(terminal, "fraudflow", "retrain", file, *options)
    yield (
        "Score: command",
        time_command(terminal, "fraudflow", "score", model, rows, "--out", scored),
    )
    parameters = {"model": str(model), "file": str(rows), "out": str(scored)}
    yield "Score: deployment", time_deployment("score/batch", **parameters)

    frame = new.to_pandas()
    loaded = mlflow.pyfunc.load_model(str(model))
    yield "Loaded model: first row", f"{measure_seconds(lambda: loaded.predict(frame[:1])):.1f} s"
    yield "Loaded model: batch", f"{measure_seconds(lambda: loaded.predict(frame)):.1f} s"
    singles = [frame[index : index + 1] for index in range(SINGLE_ROW_COUNT)]
    yield "Loaded model: one row", format_median_ms(loaded.predict, singles)
    with serve_model(model) as url, httpx.Client(timeout=120) as http:

        def post_record(record: dict[str, object]) -> None:
            http.post(url, json={"dataframe_records": [record]}).raise_for_status()

        records = new.head(SINGLE_ROW_COUNT).cast({"paid_at": str}).to_dicts()
        yield "HTTP: one row", format_median_ms(post_record, records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--models", default="xgboost", help="xgboost must be among them")
    arguments, lines = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as root, run_test_stack(Path(root, "stack")) as stack:
        os.environ["FRAUDFLOW_HOME"] = root
        terminal = Terminal(Path(root, "terminal"))
        terminal.run_fraudflow("benchmark", "ato-small", "--models", "xgboost").check_returncode()
        for name in arguments.shapes:
            (directory := Path(root, name)).mkdir()
            try:
                for operation, value in measure_interfaces(
                    SHAPES[name], arguments.models, directory, terminal, stack
                ):
                    lines.setdefault(operation, []).append(value)
                    print(name, operation, value, sep=" | ", file=sys.stderr)
            except subprocess.CalledProcessError as error:
                sys.exit(f"{name}: {error.stdout}{error.stderr}")
        start = format_median_ms(terminal.run_fraudflow, ["--help"] * 5)
    print_table(
        ["Work", *arguments.shapes], [[operation, *values] for operation, values in lines.items()]
    )
    print(f"\n`fraudflow --help`: {start}")


if __name__ == "__main__":
    main()
