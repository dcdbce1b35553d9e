"""Payment cards, e-mail addresses, phone numbers, IP addresses and IBANs."""

import ipaddress
import re

from threadledger.processors.redaction.detector import (
    ContextKeywords,
    Detector,
    MatchSpans,
    build_start_boundary,
    compile_finder,
)
from threadledger.processors.redaction.rules import PAYMENT_CARD

_NUMBER_START = build_start_boundary(r"\w") + r"(?<!\d[.-])(?<![0-9a-f]{4}-)"
_NUMBER_END = r"(?!\w|[.-]\d|-[0-9a-f]{4})"

_CARD_NUMBER = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})"  # Visa
    r"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}"  # Mastercard, Mir
    r"|3[47]\d{13}|3(?:0[0-5]|[689]\d)\d{11}(?:\d\d)?"  # American Express, Diners Club
    r"|(?:35(?:2[89]|[3-8]\d)|6011|64[4-9]\d|6[25]\d\d|5018|5020|5038|6304|6759|676[1-3])\d{12,15}"  # JCB and others
)
_ID_LABEL = re.compile(r"(?i)(?<![a-z])(?:order|invoice|id|tracking|ref|reference|transaction|ticket)\W{1,4}$")
_GROUPED_CARD_NUMBER = re.compile(
    _NUMBER_START
    + r"(?=([2-6]\d{3}([ .-])(?:\d{4}\2\d{4}\2\d{4}|\d{6}\2\d{4,5}|\d{4}\2\d{4}\2\d{1,3}))(\2\d{3})?(?!\w))",
    re.ASCII,
)
_PRECEDING_GROUPS = re.compile(r"\d{4}[ .-]\d{4}[ .-]$")


def _extract_digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))


def is_card_number(digits: str) -> bool:
    if not _CARD_NUMBER.fullmatch(digits):
        return False
    doubled_digit_sum = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (doubled_digit_sum + sum(map(int, digits[::-2]))) % 10 == 0


def _find_grouped_cards(text: str) -> MatchSpans:
    """Find card numbers in digit groups. A fifth group is either the end of the number or the security code."""
    last_end = -1
    for match in _GROUPED_CARD_NUMBER.finditer(text):
        start = match.start()
        is_in_table = start != last_end + 1 and _PRECEDING_GROUPS.search(text, max(0, start - 10), start)
        if start < last_end or is_in_table or (match[2] == "-" and re.match(r"-\w{4}", text[match.end(1) :][:5])):
            continue
        for end in (match.end(3), match.end(1)):
            if end > 0 and is_card_number(_extract_digits(text[start:end])):
                last_end = end
                yield start, end
                break


def _is_ungrouped_card(match: re.Match[str]) -> bool:
    return is_card_number(match[0]) and not _ID_LABEL.search(match.string, max(0, match.start() - 16), match.start())


_LETTER = r"A-Za-z0-9\xc0-\xd6\xd8-\xf6\xf8-\u024f"
_EMAIL = (
    build_start_boundary(_LETTER + r"_\\")
    + rf"(?<![{_LETTER}_][.+-])[{_LETTER}_][{_LETTER}_.+-]{{0,63}}+(?:'[a-zA-Z][\w.]{{1,30}}+)?"
    rf"@(?:[{_LETTER}][{_LETTER}-]{{0,62}}+\.){{1,8}}[A-Za-z]{{2,24}}+(?![0-9_(])"
)
_NOT_A_MAILBOX = re.compile(r"^git@|\.(?:png|jpe?g|gif|svg|webp|js|css|json|service)$")
_IN_URL = re.compile(r"""://[^\s/"',]*$""")


def _is_email(match: re.Match[str]) -> bool:
    start = match.start()
    return not _NOT_A_MAILBOX.search(match[0]) and not _IN_URL.search(match.string, max(0, start - 64), start)


_PHONE = (
    _NUMBER_START + r"(?:\+[1-9]\d{0,14}+(?:[ .-]?\(\d{1,4}\)\d{0,8}+)?(?:[ .-]\d{1,10}+){0,6}"
    r"|(?:1[ .-])?(?:\([2-9]\d\d\) ?\d{3}[ .-]|[2-9]\d\d-\d{3}-|[2-9]\d\d\.\d{3}\.)\d{4})" + _NUMBER_END
)
_NOT_A_PHONE = re.compile(r"\+\d+\.\d+|\+\d{1,9}|\+?\d{4}-\d\d-\d\d.*|\d+\.\d+")


def _is_phone(match: re.Match[str]) -> bool:
    return 8 <= len(_extract_digits(match[0])) <= 15 and not _NOT_A_PHONE.fullmatch(match[0])


def _is_local_phone(match: re.Match[str]) -> bool:
    return _is_phone(match) and (len(match[0]) <= 11 or not match[0].isdigit())


_IPV4 = build_start_boundary(r"\w") + r"(?<!\w\.)\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)"
_IPV6 = (
    build_start_boundary(r"\w")
    + r"(?<![0-9A-Fa-f:]:)[0-9A-Fa-f]{3,4}(?::[0-9A-Fa-f]{0,4}){1,7}(?<=[0-9A-Fa-f])(?!\w|:\w)"
)
_VERSION_LABEL = re.compile(r"(?i)(?:(?:version|release|build|section|\bv)\W{0,6}|(?:==|§) ?|[a-z]/)$")


def _is_ip_address(match: re.Match[str]) -> bool:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return False
    if address.is_loopback or address.is_unspecified or match[0].startswith("255."):
        return False
    start = match.start()
    if address.version == 6:
        return not match.string.endswith("[", 0, start) or len(match[0]) > 8  # `items[100::2]` is a slice
    return not _VERSION_LABEL.search(match.string, max(0, start - 16), start)


_IBAN_COUNTRIES = {
    15: "NO",
    16: "BE",
    18: "DK FI FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HU LB PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN = "|".join(
    rf"(?:{countries.replace(' ', '|')})\d\d(?: ?[A-Z0-9]){{{length - 4}}}"
    for length, countries in _IBAN_COUNTRIES.items()
)


def _is_iban(match: re.Match[str]) -> bool:
    code = match[0].replace(" ", "")
    return int("".join(str(int(character, 36)) for character in code[4:] + code[:4])) % 97 == 1


CARD_KEYWORDS = ContextKeywords.from_words(
    "card|cards|creditcard|cardnumber|credit|debit|visa|mastercard|amex|karte|kreditkarte|carte|tarjeta",
    "cc|pan",
    r"[2-6]\d{12}",
    max_distance_after=30,
)
_PHONE_KEYWORDS = ContextKeywords.from_words(
    "phone|telephone|phonenumber|mobile|whatsapp|msisdn|call me", "tel|fax", r"\d[\d ()./-]{6}\d"
)

# Triggers start with a rare character where they can: Hyperscan then skips over words, at twice the speed.
DETECTORS = (
    Detector(PAYMENT_CARD, (r"\d{4}[ .-]\d{4}[ .-]\d{4}[ .-]\d", r"\d{4}[ .-]\d{6}[ .-]\d{4}"), _find_grouped_cards),
    Detector(
        PAYMENT_CARD,
        (),
        compile_finder(_NUMBER_START + r"[2-6]\d{12,18}+" + _NUMBER_END, _is_ungrouped_card),
        CARD_KEYWORDS,
    ),
    Detector("email", (r"""@[^\s"@.]+\.[^\s"]""",), compile_finder(_EMAIL, _is_email)),
    Detector("phone", (r"\+[1-9][\d ().-]{7}", r"(?:[.-]|\) ?)\d{3}[ .-]\d{4}"), compile_finder(_PHONE, _is_phone)),
    Detector(
        "phone",
        (),
        compile_finder(
            _NUMBER_START + r"(?<![+(])(?:\(\d{2,5}\) ?)?\d{2,11}+(?:[ .-]\d{2,8}+){0,4}" + _NUMBER_END, _is_local_phone
        ),
        _PHONE_KEYWORDS,
    ),
    Detector("ip_address", (r"\.\d{1,3}\.\d{1,3}\.\d",), compile_finder(_IPV4, _is_ip_address)),
    Detector(
        "ip_address",
        (r"(?i)::[0-9a-f]", r"(?i)(?::[0-9a-f]{1,4}){6}:"),
        compile_finder(_IPV6, _is_ip_address),
    ),
    Detector(
        "iban",
        (r"[A-Z]{2}\d\d ?[A-Z0-9]{4} ?[A-Z0-9]{4} ?[A-Z0-9]{3}",),
        compile_finder(f"{build_start_boundary('A-Za-z0-9')}(?=[A-Z]{{2}}\\d)(?:{_IBAN})(?![A-Za-z0-9])", _is_iban),
    ),
)
