"""Renders the HTML templates. Every value is escaped unless it is Markup."""

import functools
import re

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from fraud_core.report import formatting


def render_template(template: str, **values: object) -> str:
    """Return a page that extends base.html: one file, with no script and no outside request."""
    return _create_environment().get_template(template).render(values)


def _render_inline_code(sentence: str) -> Markup:
    """Return a sentence escaped, with backtick spans as <code> elements."""
    return Markup(
        re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(formatting.sanitize_text(sentence))))
    )


def _sanitize_value(value: object) -> object:
    return value if isinstance(value, Markup) else formatting.sanitize_text(value)


@functools.cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fraud_core.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_sanitize_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _render_inline_code
    environment.globals["formatting"] = formatting
    return environment
