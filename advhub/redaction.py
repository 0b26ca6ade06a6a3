"""Masks credentials in text that is stored or displayed: those in URLs, and values of secret parameters."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

MASK = "***"

_MIN_REGISTERED_LENGTH = 6  # a shorter value would match parts of ordinary words and numbers

# Users paste passwords without percent-encoding, so one may contain `/`, `@`, `#` or a space.
_USER_INFO = re.compile(
    r"""(?<=://) (?:
        [^/\s:\[]* : (?: (?!\d+(?:[/\s'"]|$)) [^\n]{0,2000}? @ (?:\S*@)? | \S*@ )
        | [^/\s?]+ @  # a token without a user name
    )""",
    re.VERBOSE,
)
_URL_QUERY = re.compile(r"""(://[^\s?]*\?)((?:(?!['"][,)])\S)+)""")
_QUERY_VALUE = re.compile(r"=[^&]*[^&'\".,:)]")  # trailing punctuation belongs to the enclosing text

# The last word of a parameter's name, in snake case, kebab case or camel case.
_SECRET_SUFFIX = r"""(?: (?<![a-zA-Z]) | (?<=[a-z])(?=[A-Z]) ) (?i:
    token | secret | pass(?:word|wd|phrase) | pwd | credentials? | auth(?:orization)? | cookies?
    | (?:api|access|account|auth|license|private|secret|subscription) [_-]? key
)"""
_SECRET_NAME = re.compile(rf"{_SECRET_SUFFIX} \Z", re.VERBOSE)
_STRING = r"""(?: '(?:\\.|[^'\\\n])*'? | "(?:\\.|[^"\\\n])*"? )"""  # truncated text has no closing quote
_SECRET_ASSIGNMENT = re.compile(
    rf"""( {_SECRET_SUFFIX} (?: [ ]*=(?!=) | \\?['"][ ]*: ) [ ]* )
    (?! \*\*\* | (?i:true|false|none|null) \s* (?:[,)}}]|$) )
    (?: [bru]? {_STRING}
      | \\' .*? (?: (?<!\\)\\' | $ )  # a string inside a `repr`
      | [\[({{] (?: {_STRING} | [\[({{][^])}}\n]*[])}}] | [^])}}\n] )*+ [])}}]?
      | (?: (?!&\w+=) [^\s,)}}'"] )+
    )""",
    re.VERBOSE,
)

_registered_secrets: set[str] = set()


def is_secret_name(name: object) -> bool:
    """Return whether a parameter or header called `name`, such as `api_key` or `hf_token`, is a secret."""
    return _SECRET_NAME.search(str(name)) is not None


def _iterate_secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iterate_secrets(item, is_secret or is_secret_name(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_secrets(item, is_secret)
    elif isinstance(value, str | int | bytes) and is_secret:
        yield from (str(value), str(value).removeprefix("Bearer "))
    elif isinstance(value, str):
        for user_info in _USER_INFO.findall(value):
            yield user_info.removesuffix("@").split(":", 1)[-1]
        for _, query in _URL_QUERY.findall(value):
            yield query
            pairs = (pair.partition("=") for pair in query.split("&"))
            yield from (text for name, _, text in pairs if is_secret_name(name) or "sig" in name.lower())


def register_secrets(parameters: dict[str, Any]) -> None:
    """Make `redact_credentials` mask the secrets among `parameters` in any text, from now on.

    A component's error message may quote a secret without its name, where no pattern would find it.

    Args:
        parameters: A component's parameters. Secrets of fewer than six characters are ignored.
    """
    secrets = _iterate_secrets(parameters, is_secret=False)
    _registered_secrets.update(text for text in secrets if len(text) >= _MIN_REGISTERED_LENGTH)


def redact_urls(text: str) -> str:
    """Return `text` with `***` for the user information and the query values of each URL.

    The user name is masked too, because some services take a token in its position.
    """
    text = _USER_INFO.sub(f"{MASK}@", text)
    return _URL_QUERY.sub(lambda match: match[1] + _QUERY_VALUE.sub(f"={MASK}", match[2]), text)


def redact_spec(text: str) -> str:
    """Return `text` with `***` for credentials in URLs and secret parameters. It depends on `text` alone."""
    return redact_urls(_SECRET_ASSIGNMENT.sub(rf"\1{MASK}", text))


def redact_credentials(text: str) -> str:
    """Mask the credentials in URLs, the values of secret parameters, and all registered secrets.

    Args:
        text: Any text, such as a command line or an error message.

    Returns:
        The text with `***` for each credential: `ftp://***@host/run`, `remote(api_key=***)`.
    """
    text = redact_spec(text)
    for secret in sorted(_registered_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def redact_labels(labels: Iterable[str]) -> dict[str, str]:
    """Apply `redact_spec` to labels, and keep distinct labels distinct.

    Args:
        labels: The labels, in order. They may repeat.

    Returns:
        Each label's redacted form. Labels that differ only in a secret get the suffixes ` #2`, ` #3` and so
        on. Unlike a digest, a number reveals nothing of a secret, and stays the same when it is replaced.
    """
    distinct_labels = dict.fromkeys(labels)
    redacted_labels = {}
    counts: Counter[str] = Counter()
    for label in distinct_labels:
        redacted = redact_spec(label)
        candidate = redacted
        while candidate != label and (counts[candidate] or candidate in distinct_labels):
            counts[redacted] = max(counts[redacted], 1) + 1
            candidate = f"{redacted} #{counts[redacted]}"
        counts[candidate] += 1
        redacted_labels[label] = candidate
    return redacted_labels


def redact_nested(value: Any, is_secret: bool = False) -> Any:
    """Apply `redact_credentials` to JSON-like data, and mask all values under a secret's name.

    Args:
        value: A string, or dicts and lists of any depth. Other objects are returned as they are.
        is_secret: Whether `value` itself is a secret.

    Returns:
        A redacted copy.
    """
    if isinstance(value, dict):
        labels = redact_labels(key for key in value if isinstance(key, str))
        return {
            labels.get(key, key): redact_nested(item, is_secret or is_secret_name(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_nested(item, is_secret) for item in value]
    if is_secret and not isinstance(value, bool | None):
        return MASK
    return redact_credentials(value) if isinstance(value, str) else value
