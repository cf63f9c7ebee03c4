"""Takes secrets and the user's data out of what is stored or shared."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from lightning_safe.core import catalogue
from lightning_safe.findings import Finding

_SECRET_NAME = re.compile("TOKEN|SECRET|KEY|PASS|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_HIDDEN = "[hidden]"
_OPTION = re.compile(r"-\w|--[\w.-]+")
_ASSIGNMENT = re.compile(r"([\w.+~-]+=)([^=].*)", re.DOTALL)
_HARMLESS = re.compile(r"-?(\d{1,5}|\d*\.\d+)(e-?\d+)?|true|false|none|null|fit|validate|test|predict", re.IGNORECASE)
_ERROR_TEXT = re.compile(r"(?<=Error: ).+|(?<=Exception: ).+", re.DOTALL)
_SAMPLE_KEYS = re.compile(r"""(\bsamples? )(?=[^ ]*['"(\[{<]).*( of \w+)""")
_OF_RANKS, _QUOTE_ERRORS = ("deadlock", "stall", "rank-failed"), ("rank-failed", "check-unavailable")


def without_secrets(value: Any, keeps_home: bool = False) -> Any:
    """Hides tokens, passwords and the home folder in all the strings of a JSON value."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 6]
    home = "" if keeps_home else os.path.expanduser("~").rstrip(os.sep)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        for secret in sorted(secrets, key=len, reverse=True):
            value = value.replace(secret, _HIDDEN)
        return re.sub(r"://[^/@\s]+@", f"://{_HIDDEN}@", value.replace(home + os.sep, "~" + os.sep) if home else value)

    return clean(value)


def public_words(command: Sequence[str]) -> Iterator[str]:
    """Yields the script, the names of its options, and those values that are short numbers or existing paths.

    Any other word may be a secret or a prompt, whatever its option is called.
    """
    yield from command[:1]
    for previous, word in pairwise(command):
        name, value = match.groups() if (match := _ASSIGNMENT.fullmatch(word)) else ("", word)
        if "=" not in previous and _SECRET_NAME.search(previous) and not os.path.exists(previous):
            yield _HIDDEN
        elif _OPTION.fullmatch(word) or (not _SECRET_NAME.search(name) and _is_harmless(value)):
            yield word
        else:
            yield name + _HIDDEN


def _is_harmless(value: str) -> bool:
    return bool(_HARMLESS.fullmatch(value)) or os.path.exists(value)


def public_fields(finding: Finding, is_warning: bool) -> dict[str, Any]:
    """Returns what may be stored of a finding.

    An error's cause quotes labels and the error's own text, and a check of the user's may quote anything. So of those
    only the id and the place are kept. What is said of ranks quotes no data, apart from an error.
    """

    def clean(text: str) -> str:
        text = text.partition(": ")[0] if finding.id in _QUOTE_ERRORS and text is not finding.where else text
        return _SAMPLE_KEYS.sub(rf"\1{_HIDDEN}\2", _ERROR_TEXT.sub(_HIDDEN, text))

    if not (finding.id in _OF_RANKS or (is_warning and finding.id in catalogue.entries())):
        finding = Finding(str(finding.id), "", str(finding.where))
    fields = asdict(finding)
    return {name: clean(text) if isinstance(text, str) else list(map(clean, text)) for name, text in fields.items()}
