"""One spelling for the many ways in which a maths answer is written: as LaTeX, as plain text or as Python."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache

from .units import TEXT, split_unit

# An answer with more characters than this is only compared as text.
MAX_LENGTH = 2000

_THOUSANDS = r"[1-9]\d{0,2}(?:[, ]\d{3})+"
_SYMBOLS = {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "…": "..."}
_SYMBOLS |= {"≤": r"\le ", "≥": r"\ge ", "≠": r"\neq ", "±": r"\pm ", "∪": r"\cup ", "′": "'", "″": '"'}
# Full-width characters become their ASCII forms too.
_TRANSLATION = str.maketrans(_SYMBOLS) | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# Before a word, as in "5 log cabins", these are no functions.
_FUNCTIONS = "(?:sqrt|exp|ln|log|(?:arc)?(?:sin|cos|tan)h?)(?! [a-z]{3})"
_NAMES = f"{_FUNCTIONS}|pi|theta|alpha|beta|gamma|lambda|omega|phi"
_DOTS = r"(?:\.\.\.|\\[lc]?dots)"
_MATRIX = r"\\begin{pmatrix}\1\\end{pmatrix}"
_NUMBER_SET = r"\\in ?(?:\\mathbb ?\{?[A-Z]\}?|[RZNQℝℤℕℚ])(?:[_^]\{?[+*]\}?)?"
_DOMAIN = rf"(?:{TEXT}|{_NUMBER_SET}|(?:real|positive|natural|integer|number)s?\b|[a-z]\b|[ ,{{}}])"
# This may follow a function's definition, as in "f(x) = 3 for all real x". A narrower domain does not match.
_FOR_ALL = rf"(?<=\S),? ?(?:{TEXT}\{{,? ?| )?(?:\bfor (?:all|every|any)\b|\\forall|∀){_DOMAIN}++$"
# The real numbers that meet a condition, as in {x | x > 3}, are that condition.
_SET_BUILDER = r"^\\?\{ ?([a-z]) ?(?:\\in ?(?:\\mathbb ?\{?R\}?|[Rℝ]) ?)?(?:\\middle ?\||\\mid|\\?\||:)(.+?)\\?\}$"
# Commands that change only the look. The braces of their argument stay.
_LOOKS = (
    r"\\(?:(?:text)?color(?:box)?(?:\[\w+\])?|[hv]?phantom|hspace\*?) ?\{[^{}]*\}"
    r"|\\(?:tiny|small|normalsize|large|Large|LARGE"
    r"|huge|Huge|(?:footnote|script)size|(?:text|script)style|[bB]igg?[lr]?|bf|it|rm|sf|tt|emph|underline|math(?:it|sf|tt)"
    r"|boxed|fbox|(?:mathbf|boldsymbol|bm)(?=\{(?:[-\d]|\\[dt]?frac|\\sqrt)))(?![A-Za-z])"
)


def _digits(number: re.Match[str]) -> str:
    return re.sub(r"\D", "", number[0])


def _as_matrix(rows: list[str]) -> str:
    return r"\begin{pmatrix}" + r"\\".join(row.replace(",", "&") for row in rows) + r"\end{pmatrix}"


def _rows_as_matrix(nested: re.Match[str]) -> str:
    rows = re.findall(r"\[(.*?)\]", nested[1])
    is_rectangle = len({row.count(",") for row in rows}) == 1
    holds_texts_or_tuples = re.search(r"['\"(]", nested[1].replace("sqrt(", ""))
    return _as_matrix(rows) if is_rectangle and not holds_texts_or_tuples else nested[0]


def _without_outer_braces(grouped: re.Match[str]) -> str:
    """Drops the braces that a removed command leaves. `{1, 2}` keeps them, since it is a set in plain text."""
    return grouped[0] if "," in grouped[1] and grouped[1][0] not in "([" else grouped[1]


def _column_as_matrix(transposed: re.Match[str]) -> str:
    return _as_matrix(transposed[1].split(","))


def _without_degree_sign(sign: re.Match[str]) -> str:
    """A temperature's scale stays as its unit, and a space keeps degrees apart from minutes."""
    if sign[1]:
        return rf"\text{{{sign[1]}}}"
    return " " if sign[2] else ""


def _unstyled(characters: re.Match[str]) -> str:
    """`½` as `1/2`, and raised or lowered digits as plain ones."""
    return unicodedata.normalize("NFKC", characters[0]).replace("⁄", "/").replace("−", "-")


def _repeating(decimal: re.Match[str]) -> str:
    """A repeating decimal as a fraction."""
    whole = decimal[1] or "0"
    fixed = decimal[2]
    cycle = "".join(re.findall(r"\d", decimal[3]))
    value = Fraction(f"{whole}.{fixed}0") + Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Unicode's fractions, powers and indices become plain ones.
    (r"[¼-¾⅐-⅞]", lambda fraction: f" {_unstyled(fraction)}"),
    (r"⁻?[⁰¹²³⁴-⁹]+", lambda power: f"^{{{_unstyled(power)}}}"),
    (r"[₀-₉]+", lambda base: f"_{{{_unstyled(base)}}}"),
    # Fonts and sizes do not change a value.
    (r"\{\\(?:rm|it) ?(?=[A-Za-z]{1,20}\})(?!(?:st|nd|rd|th)\})", r"\\mathrm{"),
    (_LOOKS, ""),
    (r"\\(?:boldsymbol|bm)(?![A-Za-z])", r"\\mathbf"),
    # LaTeX's separators between digits go.
    (r"(?<![\d.])[1-9]\d{0,2}(?:(?:(?:,\\!|\{,\})\s*|\\,)\d{3})+(?!\d)", _digits),
    (r"(?<=\d)\\,(?=\d{3}(?!\d))", ""),
    # A decimal comma becomes a point.
    (r"(?<![\d.])(\d+|[1-9]\d{0,2}(?:\.\d{3})+)\{,\}(?=\d)", lambda whole: f"{_digits(whole)}."),
    # Delimiters, currency signs and spacing go.
    (r"\\?\$|(?<!\\)\\[()\[\]]|`|[€£¥₹]|\\(?:euro|pounds|displaystyle|left|right)(?![A-Za-z])", ""),
    (r"(?<!\\)\\[,;:! ]|\\q?quad(?![A-Za-z])|~", " "),
    (r"\s+", " "),
    # A decimal may repeat by a bar, by dots above, in brackets, or before an ellipsis.
    (r"(?<!\d)(\d*)\.(\d*)(\\(?:overline|bar) ?(?:\{\d+\}|\d)|(?:\\dot ?\{\d\}\d*){1,2}|(?<=\.)\(\d+\))", _repeating),
    (rf"(?<!\d)(\d*)\.(\d{{0,6}}?)(\d(?=\d\d)|\d{{2,9}}?)\3+ ?{_DOTS}", _repeating),
    (r"^(?:\{ ?)+((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*?)(?: ?\})+$", _without_outer_braces),
    # Markdown's emphasis goes.
    (r"(?<![\w)}])\*\*(?! )([^*]+)\*\*(?![\w(])", r"\1"),
    # So do emphasis around the whole answer and a last full stop.
    (r"^[ *_]+|(?<![\^_])[ *_.。]+$", ""),
    (r"(?:\^ ?\{ ?\\circ ?\}|\^ ?\\circ|°|\\degree)(?: ?([CF])$)?(?=(\d)?)", _without_degree_sign),
    (r"\\[dtc]frac", r"\\frac"),
    # A denominator gets its braces.
    (r"(\\frac ?\{(?:[^{}]|\{[^{}]*\})*\}) ?([A-Za-z])", r"\1{\2}"),
    (r"_\{? ?\\(max|min)(?: ?\})?", r"_{\\text{\1}}"),
    (_FOR_ALL, ""),
    (_SET_BUILDER, r"\2"),
    (rf"{TEXT}\{{ ?per ?cent ?\}}|(?<=\d) per ?cent\b|(?<!\\)%", r"\\%"),
    (r" \\%", r"\\%"),
    # A number that was set as text is still a number.
    (rf"^{TEXT}\{{ ?([-+]?\d[^{{}}]*)\}}$", r"\1"),
    # Plain text and Python become LaTeX.
    (r"√ ?(\d+|[A-Za-z])", r"\\sqrt{\1}"),
    (r"√", r"\\sqrt"),
    (rf"(?<![A-Za-z\\])(?<!\\operatorname\{{)(?:np\.|math\.)?({_NAMES})(?![A-Za-z])", r"\\\1"),
    (r" ?\*\* ?", "^"),
    (r"\^ ?(-(?:[\d.]+|[A-Za-z]))", r"^{\1}"),
    (r"(?<=\d) ?[xX*] ?(?=10\^)", r"\\times"),
    (r"(?<![A-Za-z]{2})(?<=[A-Za-z])['′]+(?![a-z])", lambda primes: "^{" + r"\prime" * len(primes[0]) + "}"),
    # Every way to write a matrix becomes a pmatrix.
    (r"(?:[(\[] ?)?\\begin\{(?:(?:small)?matrix\}|array\} ?\{[lcr ]*\})(.*?)\\end\{\w+\}(?: ?[)\]])?", _MATRIX),
    (r"\\begin\{[bB]matrix\}(.*?)\\end\{\w+\}", _MATRIX),
    (r"^(?:(?:\w+\.)?(?:Matrix|array)\()?\[ ?((?:\[[^\[\]]+\],? ?)+)\]\)?$", _rows_as_matrix),
    (r"^[(\[]([^()\[\]]+,[^()\[\]]+)[)\]]\^\{? ?(?:T|\\top|\\intercal|\\\w+\{T\})\}?$", _column_as_matrix),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
]
_COMPILED_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
_NUMBERS = [
    (re.compile(rf"(?:^|(?<=[^\\]\{{)|(?<==)|(?<== ))[-+]?{_THOUSANDS}(?=(?:\.\d+)?(?:$|\}}|\\%))"), r"[, ]"),
    (re.compile(r"^[-+]?\d{1,3}(?:_\d{3})+$"), r"_"),
]
_INTEGER = re.compile(r"-?[0-9]+")
_E_NOTATION = re.compile(r"(?<![A-Za-z\d.])(\d++\.?\d*+|\.\d++)[eE]\+?(-?)0*(\d+)(?![\d_])")
_MIXED_NUMBER = re.compile(r"^(-?\d+) (\d+)/(\d+)(?=(?:\\%)?$)")
_ROUND_ARGUMENT = re.compile(r"(?:\\sqrt|\^) ?\(")

_DECIMAL = r"(?:\d++\.?\d*+|\.\d++)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<mantissa>{_DECIMAL})(?:\\(?:times|cdot)10\^(?:\{{(?P<power>-?\d{{1,3}})\}}|(?P<digit>\d)))?"
    r"|(?P<top>\d+)/(?P<bottom>\d+)|(?P<whole>\d*)\\frac\{(?P<frac_top>(?:(?<!\d\\frac\{)-)?\d+)\}\{(?P<frac_bottom>\d+)\})"
)
_SPACE_OR_TEXT = re.compile(rf"(?<!\d) | (?!\d)|{TEXT}\{{([^{{}}]*)\}}")


def normalize(answer: str) -> str:
    """LaTeX without Markdown, delimiters, units, currency and degree signs, digit separators or e-notation."""
    return value_and_unit(answer)[0]


def value_and_unit(answer: str) -> tuple[str, str]:
    if len(answer) > MAX_LENGTH or _INTEGER.fullmatch(answer):
        return answer, ""
    return _rewritten(answer)


@lru_cache(maxsize=4096)
def _rewritten(answer: str) -> tuple[str, str]:
    text = answer.translate(_TRANSLATION)
    for pattern, replacement in _COMPILED_REWRITES:
        text = pattern.sub(replacement, text).strip()
    text, unit = split_unit(_with_braces(text))
    for pattern, separator in _NUMBERS:
        for number in pattern.findall(text):
            text = text.replace(number, re.sub(separator, "", number))
    text = _E_NOTATION.sub(r"\1\\times10^{\2\3}", text)
    return _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", text), unit


def _with_braces(text: str) -> str:
    r"""`\sqrt(...)` and `^(...)` with braces. math-verify's own repair ends at the first closing bracket."""
    opened = {match.end() - 1 for match in _ROUND_ARGUMENT.finditer(text)}
    characters = list(text)
    waiting = []
    if not opened:
        return text
    for position, character in enumerate(text):
        if character == "(":
            waiting.append(position)
        elif character == ")" and waiting:
            start = waiting.pop()
            if start in opened:
                characters[start] = "{"
                characters[position] = "}"
    return "".join(characters)


def without_text_commands(answer: str) -> str:
    return " ".join(re.sub(rf"{TEXT}\{{([^{{}}]*)\}}", r" \1 ", answer).split())


def spelling(answer: str) -> str:
    """A normalised answer without spaces and text commands. A space between digits stays, as it parts two numbers."""
    return _SPACE_OR_TEXT.sub(lambda match: spelling(match[1] or ""), answer)


def as_number(answer: str) -> Fraction | None:
    """The exact value of a normalised answer that is a plain integer, decimal, fraction or mixed number."""
    number = _NUMBER.fullmatch(spelling(answer)) if len(answer) <= MAX_LENGTH else None
    if number is None:
        return None
    if number["mantissa"]:
        value = Fraction(number["mantissa"]) * Fraction(10) ** int(number["power"] or number["digit"] or 0)
    else:
        denominator = int(number["bottom"] or number["frac_bottom"])
        if denominator == 0:
            return None
        value = Fraction(int(number["top"] or number["frac_top"]), denominator) + int(number["whole"] or 0)
    return -value if number["sign"] == "-" else value
