"""The versions of the formats that we store."""

from .._utils.errors import InputError


def require_readable(file: object, version: object, newest: int) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise InputError(
            f"'{file}' has format version {version!r}, but this release reads up to {newest}. Upgrade trl-shaping."
        )
