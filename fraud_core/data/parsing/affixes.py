"""What surrounds the digits of an amount: a currency, a sign, parentheses, DR or CR."""

import re

import polars as pl

# Currencies whose code marks a number even with no space and no decimals, as in USD12.
_MAJOR_CODES = re.findall(
    r"\w+", "USD EUR GBP JPY CHF CAD AUD NZD CNY INR BRL MXN SEK NOK DKK PLN CZK ZAR SGD HKD"
)
# ISO 4217, with recently withdrawn codes and RMB.
_OTHER_CODES = re.findall(
    r"\w+",
    """AED AFN ALL AMD ANG AOA ARS AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BSD BTN BWP BYN BZD
    CDF CLP COP CRC CUP CVE DJF DOP DZD EGP ERN ETB FJD FKP GEL GHS GIP GMD GNF GTQ GYD HNL HRK HTG
    HUF IDR ILS IQD IRR ISK JMD JOD KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD
    MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MYR MZN NAD NGN NIO NPR OMR PAB PEN PGK PHP PKR PYG QAR
    RMB RON RSD RUB RWF SAR SBD SCR SDG SHP SLE SLL SOS SRD SSP STN SVC SYP SZL THB TJS TMT TND TOP
    TRY TTD TWD TZS UAH UGX UYU UZS VES VND VUV WST XAF XCD XCG XOF XPF YER ZMW ZWG ZWL""",
)
# Symbols and abbreviations in upper case, with the codes that they stand for, likeliest first.
_CODES_BY_SYMBOL = {
    symbol: tuple(codes.split())
    for symbol, codes in {
        "$": "USD CAD AUD NZD SGD HKD MXN ARS CLP COP TWD",
        **{"US$": "USD", "C$": "CAD", "CA$": "CAD", "A$": "AUD", "AU$": "AUD", "NZ$": "NZD"},
        **{"HK$": "HKD", "S$": "SGD", "R$": "BRL", "MX$": "MXN", "NT$": "TWD", "€": "EUR"},
        **{"£": "GBP", "¥": "JPY CNY", "円": "JPY", "元": "CNY", "RMB": "CNY", "₹": "INR"},
        **{"RS": "INR PKR LKR NPR MUR", "KR": "SEK NOK DKK ISK", "ZŁ": "PLN", "KČ": "CZK"},
        **{"R": "ZAR", "RM": "MYR", "RP": "IDR", "FT": "HUF", "LEI": "RON", "TL": "TRY"},
        **{"₺": "TRY", "FR": "CHF", "KSH": "KES", "₩": "KRW", "₽": "RUB", "₦": "NGN", "₪": "ILS"},
    }.items()
}
_MAJOR_CURRENCY = rf"[A-Z]{{0,2}}\p{{Sc}}|{'|'.join(_MAJOR_CODES)}|kr\.?|zł|Kč|円|元"
_ANY_CURRENCY = (
    rf"{_MAJOR_CURRENCY}|(?i:{'|'.join([*_MAJOR_CODES, *_OTHER_CODES])})"
    r"|(?i:Rs|RM|Rp|Ft|lei|TL|Fr|KSh)\.?|R"
)
_PREFIX = rf"^([-+(]?) ?({_ANY_CURRENCY}) *([-+(]?[0-9.,])"
_SUFFIX = rf"([0-9.,)-]) *({_ANY_CURRENCY})([-)]?)$"
_MARKER = r"(?i)^(DR|DB|CR)\.? |([^A-Z])(DR|DB|CR)\.?$"


def split_affixes(text: pl.Series) -> pl.DataFrame:
    """Return the columns `number` (any minus as a leading hyphen), `currency` and `marker`."""
    nulls = pl.Series(dtype=pl.String).clear(len(text))
    # Splitting costs several regex passes, and most columns have only digits and separators.
    if not text.str.contains(r"[^0-9.,-]|.-").any():
        return pl.DataFrame({"number": text, "currency": nulls, "marker": nulls})
    text = text.str.normalize("NFKC").str.replace("[\N{MINUS SIGN}\N{EN DASH}]", "-")
    marker = nulls
    if text.str.contains(_MARKER).any():
        marker = text.str.extract(_MARKER, 1).fill_null(text.str.extract(_MARKER, 3))
        marker = marker.str.to_uppercase().replace("DB", "DR")
        text = text.str.replace(_MARKER, "$2").str.strip_chars()
    currency = text.str.extract(_SUFFIX, 2).fill_null(text.str.extract(_PREFIX, 2))
    number = (
        text.str.replace(_PREFIX, "$1$3")
        .str.replace(_SUFFIX, "$1$3")
        .str.replace(r"^\((.*)\)$|^(.*[0-9])-$", "-$1$2")
        .str.replace(r" %$", "%")
        .str.replace(r"^([-+]) ", "$1")
    )
    return pl.DataFrame({"number": number, "currency": currency, "marker": marker})


def has_ambiguous_affix(text: pl.Series) -> pl.Series:
    """Return which values may be a code such as R123 or TOP10, and not an amount."""
    has_letter = text.str.contains(r"^\p{L}+[0-9]+$|^[0-9]+\p{L}+$")
    return has_letter & ~text.str.contains(_MAJOR_CURRENCY)


def get_currency_codes(symbol: str) -> tuple[str, ...]:
    """Return the ISO codes that a value of the column `currency` may stand for."""
    symbol = symbol.upper().rstrip(".")
    return _CODES_BY_SYMBOL.get(symbol, (symbol,))
