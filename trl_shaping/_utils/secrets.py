"""Keeping tokens, keys and passwords out of what is stored. Only settings are hidden, and only as they are written."""

import base64
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self
from urllib.parse import quote_plus, unquote

from .patching import patched

# Every text that stands in for a secret starts with this.
HIDDEN = "[hidden"
# A shorter value may be a placeholder such as "x", which must not be redacted from a text.
SHORTEST_SECRET = 8

_SPECIAL_TOKENS = "".join(f"(?<!{name}_)" for name in ("bos", "eos", "pad", "unk"))
_KEY = r"(?:api|access|secret|private)[_-]?key|password|credentials?|authorization"
_NAME = rf"(?:{_KEY}|{_SPECIAL_TOKENS}token|secret)"
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
# This finds a secret inside a mapping that is written as text, as in a flag.
_SECRET_IN_TEXT = re.compile(
    rf"""([\w-]{{0,40}}?{_NAME})["']?\s*[:=]\s*["']?(?:Bearer )?(?!{re.escape(HIDDEN)})([^\s"',&}}]+)""", re.IGNORECASE
)
# A password may hold a slash that nobody escaped. A colon before digits and a slash is a port.
_USER_PART = re.compile(r"(?<=://)(?:[^\s/]+|[^\s/:]*:(?!\d+/)\S+)(?=@)")
_URL_QUERY = re.compile(r"""(://[^\s?"']*\?)((?:\[hidden \w{4}\]|[^\s"'}])*[^\s"'}.,;:)])""")
_QUERY_VALUE = re.compile(r"(?<![^&])(?:([^&=]*)=)?([^&]+)")
# A secret with such a name or value only gives access. Any other, such as an `end_token`, may change the result.
_CREDENTIAL_NAME = re.compile(
    rf"(?:{_KEY}|(?:^|[_-])key|(?:hub|hf|auth|access|api|bearer|kwargs)[._-]?token|client_?secret)$", re.IGNORECASE
)
_CREDENTIAL = re.compile(r"(?:hf_|sk-)\S+|(?=.*\d)[\w.=+/-]{20,}")
_CHECKSUM = re.compile(rf"(?<={re.escape(HIDDEN)}) [0-9a-f]{{4}}(?=\])")


def without_secrets(settings: object) -> Any:
    """A copy to store. All values under `env` are hidden, since a variable's name may not show that it is a secret."""
    hidden = _each_secret(settings, lambda text, stand_in: stand_in)
    if isinstance(hidden, dict) and isinstance(hidden.get("env"), dict):
        hidden["env"] = {
            name: value if str(value).startswith(HIDDEN) else _with_checksum(str(value))
            for name, value in hidden["env"].items()
        }
    return hidden


def without_url_secrets(text: str) -> str:
    """The text with the user part and the query values of each URL hidden."""

    def hide_value(pair: re.Match[str]) -> str:
        name, value = pair.groups("")
        if value.startswith(HIDDEN) or value == f"{name}=":
            return pair[0]
        return pair[0].removesuffix(value) + _stand_in(name, value)

    text = _USER_PART.sub(f"{HIDDEN}]", text)
    return _URL_QUERY.sub(lambda url: url[1] + _QUERY_VALUE.sub(hide_value, url[2]), text)


def without_checksums(text: str) -> str:
    return _CHECKSUM.sub("", text)


def changed_settings(saved: Mapping[str, object], wanted: Mapping[str, object]) -> list[str]:
    """The keys that differ between two stored copies. A checksum that an older release did not store is no change."""

    def differs(old: object, new: object) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            return any(key in old or key != "value_checksum" for key in changed_settings(old, new))
        if isinstance(old, list) and isinstance(new, list):
            return len(old) != len(new) or any(map(differs, old, new))
        if isinstance(new, str) and old == without_checksums(new):
            return False
        return bool(old != new)

    return sorted(key for key in {*saved, *wanted} if differs(saved.get(key), wanted.get(key)))


def redact(text: str, settings: object) -> str:
    """The text without the secrets that the settings hold. A server may echo a part of a URL, such as its query."""
    secrets = _secrets(settings)
    parts = [part for secret in secrets for part in _url_parts(secret)]
    for secret in sorted({*parts, *secrets}, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, without_url_secrets(secret) if _url_parts(secret) else f"{HIDDEN}]")
    return without_url_secrets(text)


def hidden_in_pickles(args: object) -> AbstractContextManager[None]:
    """transformers pickles a trainer's arguments beside a model. Meanwhile their secrets work, but are not pickled."""
    return patched(args, **_secret_attributes(args, _Unpickled))


def hidden_from_readers(args: object) -> AbstractContextManager[None]:
    """Hides the secrets while a tracker stores the arguments. transformers itself hides those that end in `_token`."""
    hidden = _secret_attributes(args, lambda text, stand_in: stand_in)
    return patched(args, **{name: value for name, value in hidden.items() if not name.endswith("_token")})


def _secret_attributes(args: object, replace: Callable[[str, str], Any]) -> dict[str, Any]:
    return {name: _each_secret(value, replace, name) for name, value in vars(args).items() if _secrets({name: value})}


def _url_parts(text: str) -> list[str]:
    """The secrets of the URLs in the text, as they are written and as a client would send them."""
    written = []
    basic_credentials = []
    for user_part in _USER_PART.findall(text):
        written += user_part.split(":", 1)
        pair = user_part if ":" in user_part else f"{user_part}:"
        basic_credentials.append(base64.b64encode(unquote(pair).encode()).decode())
    for _, query in _URL_QUERY.findall(text):
        written += [value for _, value in _QUERY_VALUE.findall(query)]
    unquoted = list(map(unquote, written))
    return [*written, *unquoted, *map(quote_plus, unquoted), *basic_credentials]


def _secrets(settings: object) -> list[str]:
    found: list[str] = []
    _each_secret(settings, lambda secret, _: found.append(secret))
    return found


class _Unpickled(str):
    """A text that is pickled as its stand-in, or as None if all of it is secret."""

    stand_in: str

    def __new__(cls, text: str, stand_in: str) -> Self:
        secret = super().__new__(cls, text)
        secret.stand_in = stand_in
        return secret

    def __reduce__(self) -> tuple[Any, ...]:
        if self.stand_in.startswith(HIDDEN):
            return type(None), ()
        return str, (self.stand_in,)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__


def _each_secret(value: object, replace: Callable[[str, str], Any], path: str = "") -> Any:
    """A copy with `replace(text, stand_in)` for each text that is a secret or holds one."""
    if isinstance(value, dict):
        return {key: _each_secret(part, replace, f"{path}.{key}") for key, part in value.items()}
    if isinstance(value, list):
        return [_each_secret(part, replace, path) for part in value]
    if not isinstance(value, str) or not value or value.startswith(HIDDEN):
        return value
    if _SECRET_NAME.search(path):
        return replace(value, _stand_in(path, value))
    if not (value.lstrip().startswith("{") or "://" in value):
        return value

    def hide(match: re.Match[str]) -> str:
        return match[0].removesuffix(match[2]) + _stand_in(match[1], match[2])

    hidden = _SECRET_IN_TEXT.sub(hide, without_url_secrets(value))
    return value if hidden == value else replace(value, hidden)


def _stand_in(name: str, secret: str) -> str:
    is_credential = _CREDENTIAL_NAME.search(name) or _CREDENTIAL.fullmatch(secret)
    return f"{HIDDEN}]" if is_credential else _with_checksum(secret)


def _with_checksum(secret: str) -> str:
    """16 bits show when a value changes, and are too few to tell what it is."""
    return f"{HIDDEN} {zlib.crc32(secret.encode()) % 2**16:04x}]"
