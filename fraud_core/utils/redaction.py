"""Redaction of card numbers and URL secrets from text that is shown, logged or stored."""

import re
from urllib.parse import unquote

REDACTED = "-withheld-"  # Replaces the secret parts of a URL.
_CARD_NUMBER = re.compile(
    r"(?<!\d)(?<!\d\.)(?:\d{12,}|\d{4}(?:[ -]\d{3,6}){2}[ -]\d{1,7}|\d{4}[ -]\d{6}[ -]\d{4,5})"
)
_SCHEME = r"[A-Za-z][\w+.-]{0,31}://"
_URL_IN_TEXT = re.compile(rf"{_SCHEME}\S*[^\s.,:;)'\"`]")
_CHAIN_SEPARATOR = re.compile(rf"::(?={_SCHEME})")
# Authorities that cannot be the start of a user name or password.
_DOMAIN_OR_ADDRESS = re.compile(
    r"[\w-]+(\.[\w-]+)+|(localhost|\d+(\.\d+){3}|\[[\da-fA-F:]+\])(:\d+)?"
)
_HOST_AND_PORT = re.compile(r"(\[[^]]*\]|[^:]*)(:\d*)?")
# Azure's CONTAINER@ACCOUNT has the syntax of user information, but is a location.
_AZURE_CONTAINER = re.compile(
    r"(abfss?|wasbs?|az)://[a-z\d-]{3,63}@[a-z\d]+\.(dfs|blob)\.core\.windows\.net(/|$)"
)
_SCHEMES_WITHOUT_HOST = frozenset(
    {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "file", "memory", "zip", "tar"}
)
_HTTP_QUERY = re.compile(r"[?#].")
# Outside HTTP, "?" is also a glob wildcard and "#" a legal character, as in part-?.csv. They start
# a query or fragment before NAME=, before a token, or after a complete file extension.
_PATH_QUERY = re.compile(
    r"[?#](?:[^/?#]*\w=|[^\W_]{6})|(?P<extension>\.[A-Za-z][A-Za-z\d]{1,6})[?#]\w"
)


def redact_card_numbers(text: str, mask: str = "[number]") -> str:
    """Replace each run of digits that is shaped like a card number, grouped or not."""
    return _CARD_NUMBER.sub(mask, text)


def redact_url(url: str) -> str:
    """Return `url` with its user information, query and fragment replaced by REDACTED.

    Each link of a chained fsspec URL is redacted. Passwords need not be percent-encoded: where
    that makes a URL ambiguous, every part that is secret in either reading is replaced.
    Text without "://", such as a path or a `generated:` source, is returned unchanged.
    """
    links = []
    for link in _CHAIN_SEPARATOR.split(url):
        links.append(_redact_link(link))
        if links[-1].endswith(REDACTED):  # A query can contain the separator.
            break
    return "::".join(links)


def split_credentials(url: str) -> tuple[str, tuple[str, str] | None]:
    """Return an HTTP `url` without its user information, and that as (user, password) or None."""
    if not (match := re.fullmatch(r"(https?://)([^:/]*(?::.*)?)@([^@]*)", url, re.IGNORECASE)):
        return url, None
    user, _, password = match[2].partition(":")
    return match[1] + match[3], (unquote(user), unquote(password))


def redact_urls(text: str) -> str:
    """Apply `redact_url` to every URL in a message. Whitespace ends a URL."""
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)


def _redact_link(url: str) -> str:
    prefix, separator, location = url.partition("://")
    if not separator:
        return url
    scheme = prefix.rpartition("::")[2].lower()
    prefix += separator
    authority = re.split("[/?#]", location, maxsplit=1)[0]
    if "@" in location and _may_have_user_information(scheme, authority, location):
        user_information, _, location = location.rpartition("@")
        may_contain_host = "@" in user_information or _HOST_AND_PORT.fullmatch(authority)
        if may_contain_host and re.search("[?#]", user_information):
            return prefix + REDACTED  # The last "@" may be inside a query.
        prefix += f"{REDACTED}@"
    if query := (_HTTP_QUERY if scheme in ("http", "https") else _PATH_QUERY).search(location):
        start = query.end("extension") if query.lastgroup else query.start()
        location = location[: start + 1] + REDACTED
    return prefix + location


def _may_have_user_information(scheme: str, authority: str, location: str) -> bool:
    """Return False if `authority` is certainly a host or bucket, so that any "@" is in the path."""
    if _DOMAIN_OR_ADDRESS.fullmatch(authority) or _AZURE_CONTAINER.match(f"{scheme}://{location}"):
        return False
    return scheme not in _SCHEMES_WITHOUT_HOST or "@" in authority or ":" in authority
