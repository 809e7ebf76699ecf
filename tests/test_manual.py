"""The manual's examples run, its links resolve, and the options of its commands exist."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import polars as pl
import pytest
import typer
from typer.testing import CliRunner

import fraud_core
from deployments.cli import app
from fraud_core import load_dataset

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.integration
def test_the_library_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_code_blocks(DOCS / "library.md", "python")), {})
    assert (tmp_path / "results" / "report.html").is_file()
    assert (tmp_path / "backtest" / "backtest.csv").is_file()
    assert "fraud_probability" in capsys.readouterr().out


def test_the_library_page_lists_every_public_name():
    reference = (DOCS / "library.md").read_text().partition("## Reference")[2]
    assert set(fraud_core.__all__) <= set(re.findall(r"`(\w+)`", reference))


def test_the_tutorial_matches_its_generated_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = DOCS / "tutorial.md"
    exec(find_code_blocks(page, "python")[0], {})

    result = CliRunner().invoke(app, shlex.split(find_commands(page)[0]))

    assert result.exit_code == 0, result.output
    expected_keys = tomllib.loads(find_code_blocks(page, "toml")[0])
    assert tomllib.loads((tmp_path / "payments.toml").read_text()) == expected_keys
    event = json.loads(re.search(r"-d '(\{.*?\})'", page.read_text(), re.S)[1])
    assert set(event) == set(pl.read_csv("new.csv").columns)


def test_the_readme_lists_every_page():
    listed_pages = re.findall(r"^\| \[.*?\]\((.*?)\)", README.read_text(), re.M)
    assert {ROOT / path for path in listed_pages} == set(PAGES) - {README}


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`([\w/]+\.(?:py|toml))`", (DOCS / "architecture.md").read_text())
    packages = ("fraud_core", "tasks", "tests")
    files = [*ROOT.glob("*.toml"), *(p for name in packages for p in (ROOT / name).rglob("*.*"))]
    assert paths
    assert [path for path in paths if not any(file.match(path) for file in files)] == []


def find_links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def find_commands(page):
    text = page.read_text().replace("\\\n", " ")
    lines = re.findall(r"^(?:    )?(?:\w+=\S+ )?fraudflow ([a-z]+(?: .*)?)$", text, re.M)
    return [line for line in lines if line.split()[0] in COMMANDS or "--" in line]


def parametrize_examples(name, find_examples):
    """Make a test case of each example in the manual, and fail collection if there is none."""
    cases = [
        pytest.param(page, example, id=f"{page.name}-{index}")
        for page in PAGES
        for index, example in enumerate(find_examples(page))
    ]
    assert cases, f"The manual has no {name}"
    return pytest.mark.parametrize(("page", name), cases)


@parametrize_examples("link", find_links)
def test_a_link_resolves_to_a_file_and_heading(page, link):
    path, anchor = link
    target = page.parent / path if path else page
    assert target.exists()
    if anchor:
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@parametrize_examples("toml", lambda page: find_code_blocks(page, "toml"))
def test_a_dataset_file_example_loads(page, toml, tmp_path):
    keys = tomllib.loads(toml)
    file = tmp_path / "example.toml"
    file.write_text(toml if "source" in keys else f'source = "rows.csv"\n{toml}')
    assert load_dataset(file).model_fields_set >= set(keys) != set()


@parametrize_examples("line", find_commands)
def test_a_command_and_its_options_exist(page, line):
    name, *words = shlex.split(line, comments=True)
    known_options = {
        option
        for parameter in COMMANDS[name].params
        for option in parameter.opts + parameter.secondary_opts
    }
    assert {word for word in words if word.startswith("--")} <= known_options


def test_the_readme_makefile_and_metadata_name_the_same_python_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lowest, limit = re.fullmatch(r">=3\.(\d+),<3\.(\d+)", project["requires-python"]).groups()
    versions = f"Python 3.{lowest} to 3.{int(limit) - 1}"
    makefile = (ROOT / "Makefile").read_text()
    assert versions in README.read_text()
    assert versions in makefile
    assert f"(3, {lowest}) <= sys.version_info < (3, {limit})" in makefile
