import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml

from fraud_core.report.formatting import (
    escape_markdown,
    format_percent,
    format_significant,
    sanitize_text,
)
from fraud_core.report.markdown import render_markdown_table


@given(st.text("ab_*`[]()<>!&|\\~#\n\x1b", max_size=20))
def test_markdown_shows_any_text_as_it_is(text):
    table = render_markdown_table(["name"], [[escape_markdown(f"a {text} b")]])
    html = MarkdownIt().enable(["table", "strikethrough"]).render(table)
    assert f"<td>{escapeHtml(sanitize_text(f'a {text} b'))}</td>" in html


def test_an_address_does_not_become_a_link():
    escaped = escape_markdown("https://example.org www.example.org a@example.org")
    assert not any(start in escaped for start in ("://", "www.", "@"))


@pytest.mark.parametrize(
    "number",
    ["4539148803436467", "4539 1488 0343 6467", "4539-1488-0343-6467", "3782 822463 10005"],
)
def test_card_numbers_are_hidden(number):
    assert sanitize_text(f"card no.{number}.") == "card no.[number]."


def test_figures_and_dates_are_left_alone():
    sentence = "1,504,628 rows from 2018-07-25 to 2018-08-08 at a rate of 0.30000000000000004"
    assert sanitize_text(sentence) == sentence


def test_small_and_missing_figures_stay_readable():
    assert [format_percent(0.8667), format_percent(0.000123), format_percent(0)] == [
        "86.7%",
        "0.012%",
        "0%",
    ]
    assert [format_significant(0.000376), format_significant(12345.6)] == ["0.000376", "12,346"]
    assert format_percent(float("nan")) == format_significant(float("inf")) == "\N{EN DASH}"
