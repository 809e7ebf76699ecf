"""Tokenizing a SQL expression, and refusing anything that reads more than its own row.

Polars opens files and reads the clock while it parses SQL, so an expression is checked before
Polars sees it. Every word that is not on an allowlist here is a column name.
"""

import functools
import re
from enum import Enum, auto
from typing import NamedTuple

from fraud_core.data.column_names import quote_text
from fraud_core.errors import InputError

MAX_CHARACTERS = 20_000
MAX_OPERATIONS = 300  # Tokens other than literals and commas, so that an IN list may be long.
MAX_DEPTH = 12


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


NUMERIC_FUNCTIONS = _split_words(
    "abs acos asin atan atan2 cbrt ceil ceiling cos degrees div exp floor ln log10 log1p log2 mod "
    "pi pow power radians round sign sin sqrt tan trunc"
)
TEXT_FUNCTIONS = _split_words(
    "char_length concat concat_ws ends_with initcap left length lower ltrim regexp_extract "
    "regexp_like regexp_replace replace reverse right rtrim split_part starts_with strpos substr "
    "substring trim upper"
)
FUNCTIONS = (
    NUMERIC_FUNCTIONS
    | TEXT_FUNCTIONS
    | _split_words("cast try_cast coalesce greatest if ifnull least nullif")
    | _split_words("date_part datediff extract strftime")
    | _split_words("year quarter month week day dayofweek dayofyear hour minute second")
)
_KEYWORDS = _split_words(
    "and between case else end false ilike in is like not null or then true when"
)
_TYPES = _split_words("bigint boolean date double float int integer text timestamp varchar")
_DATE_PARTS = _split_words("year quarter month week day dow doy isodow hour minute second epoch")
_FROM_FUNCTIONS = ("extract", "substring")
_REFUSED_WORDS = {
    **dict.fromkeys(("select", "with", "exists", "from"), "a subquery"),
    "over": "a window function",
    **dict.fromkeys(
        ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"),
        "the current time",
    ),
}
_TOKEN = re.compile(
    r"""(?P<SPACE>\s+|--[^\n]*)
    |(?P<STRING>'(?:[^']|'')*')
    |(?P<NUMBER>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!\w))
    |(?P<QUOTED>"(?:[^"]|"")+"|`[^`]+`)
    |(?P<WORD>\w+)
    |(?P<SYMBOL><=|>=|<>|!=|==|\|\||::|[-+*/%<>=(),])
    |(?P<INVALID>.)""",
    re.VERBOSE,
)


class TokenType(Enum):
    COLUMN = auto()
    FUNCTION = auto()
    KEYWORD = auto()
    NUMBER = auto()
    STRING = auto()
    SYMBOL = auto()


class Token(NamedTuple):
    type: TokenType
    text: str  # A column's name is unquoted. Functions and keywords are in lower case.
    function: str = ""  # The function whose parentheses directly enclose the token.


@functools.lru_cache(maxsize=1024)
def tokenize_expression(expression: str) -> tuple[Token, ...]:
    """Return the tokens of a row-wise, deterministic expression. Raises InputError otherwise."""
    if len(expression) > MAX_CHARACTERS:
        raise InputError(f"it exceeds {MAX_CHARACTERS:,} characters: split it into several columns")
    matches = [match for match in _TOKEN.finditer(expression) if match.lastgroup != "SPACE"]
    tokens: list[Token] = []
    enclosing = [""]
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        group, text = str(match.lastgroup), match[0]
        if group == "INVALID":
            raise InputError(
                f"{text!r} at character {match.start() + 1} is not valid: put text in single "
                "quotes, and a column name with punctuation in double quotes"
            )
        if group == "QUOTED":
            token_type, text = TokenType.COLUMN, text[1:-1].replace('""', '"')
        elif group == "WORD":
            token_type = _classify_word(text.lower(), tokens, following[0] if following else "")
            text = text if token_type == TokenType.COLUMN else text.lower()
        else:
            token_type = TokenType[group]
        if token_type == TokenType.SYMBOL and text == "(":
            is_call = bool(tokens) and tokens[-1].type == TokenType.FUNCTION
            enclosing.append(tokens[-1].text if is_call else "")
        elif token_type == TokenType.SYMBOL and text == ")":
            enclosing = enclosing[:-1] or [""]
        if len(enclosing) > MAX_DEPTH + 1:
            raise InputError(f"it nests deeper than {MAX_DEPTH}: split it into several columns")
        tokens.append(Token(token_type, text, enclosing[-1]))
    literals = (TokenType.NUMBER, TokenType.STRING)
    if sum(token.type not in literals and token.text != "," for token in tokens) > MAX_OPERATIONS:
        raise InputError(f"it exceeds {MAX_OPERATIONS} operations: split it into several columns")
    if not any(token.type == TokenType.COLUMN for token in tokens):
        raise InputError("it reads no column: name one, without single quotes")
    return tuple(tokens)


def list_column_names(expression: str) -> list[str]:
    """Return the columns that `expression` reads, as it spells them."""
    tokens = tokenize_expression(expression)
    return list(dict.fromkeys(token.text for token in tokens if token.type == TokenType.COLUMN))


def _classify_word(word: str, earlier: list[Token], following: str) -> TokenType:
    previous = earlier[-1] if earlier else Token(TokenType.SYMBOL, "")
    after = "" if previous.type == TokenType.COLUMN else previous.text
    is_contextual_keyword = (
        (word == "as" and previous.function in ("cast", "try_cast"))
        or (word in _TYPES and after in ("as", "::"))
        or (word == "precision" and after == "double")
        or (word in ("date", "timestamp", "interval") and following.startswith("'"))
        or (word in _DATE_PARTS and after == "(" and previous.function == "extract")
        or (word in _DATE_PARTS and previous.type == TokenType.STRING)
        or (word == "distinct" and after in ("is", "not"))
        or (word == "from" and after == "distinct")
        or (word in ("from", "for") and after != "(" and previous.function in _FROM_FUNCTIONS)
    )
    if word in _KEYWORDS or is_contextual_keyword:
        return TokenType.KEYWORD
    if word in _REFUSED_WORDS:
        raise InputError(
            f"{word.upper()} gives {_REFUSED_WORDS[word]}, and an expression reads only its own "
            "row: use `[[aggregates]]` or `[[lookups]]`, or put a column name in double quotes"
        )
    if after in ("as", "::"):
        raise InputError(f"{quote_text(word)} is not a type: use {', '.join(sorted(_TYPES))}")
    if following != "(":
        return TokenType.COLUMN
    if word not in FUNCTIONS:
        raise InputError(
            f"the function {quote_text(word)} is not allowed, because an expression is "
            "deterministic and reads only its own row: use `[[aggregates]]` for other rows, or "
            f"one of {', '.join(sorted(FUNCTIONS))}"
        )
    return TokenType.FUNCTION
