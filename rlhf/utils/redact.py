"""Recognising credentials, and keeping them out of messages and logs. `config/secrets.py` finds those of a config."""

import base64
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<hidden>"
USERINFO = re.compile(r"(?<=://)(?:[^\s/?]*|[^\s/:]*:(?!\d+[/?])\S*)(?=@)")
_SHORTEST_SECRET = 4  # a shorter one would be found in every message
DISTINCTIVE_LENGTH = 8  # a shorter value, such as `true`, also turns up in text that has nothing to do with it

# Words that mark a name as a credential's, wherever they stand in it.
_ANYWHERE = {"password", "passwd", "passphrase", "secret", "credential", "credentials", "authorization", "apikey"}
# Words that do so only at the end of the name.
_AS_LAST_WORD = {
    *("key", "keys", "token", "pass", "pwd", "pw", "auth", "bearer", "cookie", "cookies", "secrets"),
    *("signature", "sig", "jwt", "pat", "accesskey", "accesstoken", "authtoken"),
}
# Before `key` or `token`, these show that a column or a model's token is meant.
_INNOCENT = {
    *("bos", "eos", "pad", "unk", "sep", "mask", "stop", "start", "end", "think", "special", "image", "yes", "no"),
    *("answer", "prompt", "input", "output", "label", "column", "sort", "score", "reward", "text", "response"),
    *("question", "solution", "target", "gold", "truth", "category", "metric", "result", "field", "data", "function"),
}
# Placeholders, and words that logs are made of. As the value of a key such as `key`, they are no secret.
_ORDINARY = {*_INNOCENT, "length", "user", "assistant", "system", "tool", "none", "null", "empty", "true", "false"}

# These mark a name wherever they stand in it, once its words are run together.
_COMPOUND = re.compile(
    r"passw(?:or)?d|passphrase|secrets?$|(?:api|app|client)secret"
    r"|(?:api|access|account|secret|private|license|subscription|master|signing|encryption)key(?!word)"
    r"|(?:api|access|auth|bearer|refresh|session|hf|github|sas)token(?!i[sz]|s)"
)
# These do so only if the value looks random too.
_DOUBTFUL = {"key", "keys", "token", "auth", "bearer", "cookie", "pwd", "pass", "pat", "jwt", "creds"}
_RANDOM = re.compile(r"(?=.*[A-Z0-9])\w[\w.~+/=-]{11,}")
# A name that ends in one of these is about a credential, and does not hold it.
_ABOUT = {
    *("path", "file", "dir", "env", "var", "name", "url", "header", "type", "column", "field", "model", "format"),
    *("len", "length", "limit", "count", "budget", "ttl", "timeout", "pattern", "mode", "method", "ids"),
}
# A name with its value, inside a longer text.
_ASSIGNMENT = re.compile(
    r"""
    (?: (?P<in_query>(?<=[?&])) | (?P<in_list>(?<=;)) )?
    (?<![\w.-]) (?P<flag>--)? (?P<quote>["']?) (?P<name>[A-Za-z][\w.-]*) (?P=quote)
    (?P<sign> [ ]+=[ ]* | = | :[ ]*(?:(?:Bearer|Basic|Token)[ ])? | (?(flag)[ ]+(?!-)|(?!)) )
    (?= (?P<value>
        <hidden[^>]*> | '(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*" | \{[^}]*\}
        | (?(in_query) [^\s&\#]* | (?(in_list) [^;\n]* | [^\s;]* ))
    ) )
    """,
    re.VERBOSE,
)
# Credentials that are known by their form.
_FORMS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?-----END [A-Z ]*PRIVATE KEY-----"
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"  # a JSON web token
    r"|\b(?:glpat-|gsk_|xai-|tvly-|pplx-|nvapi-|r8_|e2b_|[sr]k_(?:live|test)_|ya29\.|ASIA)(?=[\w.-]*\d)[\w.-]{16,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)\d+/[\w-]+"
    r"|(?<![^\s=])[\w.-]+:[^\s@/]+(?=@(?:tcp|unix)\()"  # the user and password of a MySQL address
)

_known_secrets: set[str] = set()


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def names_a_credential(name: str) -> bool:
    """Whether a key or variable is named like a credential: `api_key` and `authToken` are, and `eos_token` is not.

    Stored runs are identified by hashes that depend on this rule, so a new kind of name goes in `holds_a_credential`.
    """
    words = _words(name)
    if _ANYWHERE & set(words):
        return True
    if not words or words[-1] not in _AS_LAST_WORD:
        return False
    return len(words) == 1 or words[-2] not in _INNOCENT


def holds_a_credential(name: str, value: str) -> bool:
    """Whether `value` is a credential, under `name`. This also knows names such as `api_key_judge` and `PGPASSWORD`."""
    words = _words(name)
    if names_a_credential(name):
        return True
    if not words or words[-1] in _ABOUT:
        return False
    if _COMPOUND.search("".join(words)):
        return True
    return bool(_DOUBTFUL & set(words)) and not _INNOCENT & set(words) and _RANDOM.fullmatch(value) is not None


def with_credentials_masked(text: str, mask: Callable[[str], str]) -> str:
    """Replaces each credential inside a text, such as a connection string, with what `mask` returns for it.

    Where that is empty, the credential's name goes too, so that a second pass finds nothing.
    """
    parts, done = [], 0
    for match in _ASSIGNMENT.finditer(text):
        value = match["value"]
        secret = value[1:-1] if value[:1] + value[-1:] in ("''", '""', "{}") else value
        if match.start() >= done and _assigns_a_credential(match, secret):
            masked = mask(secret)
            parts += [text[done : match.start()], masked and match[0] + value.replace(secret, masked)]
            done = match.end("value")
    return _FORMS.sub(lambda form: mask(form[0]), "".join([*parts, text[done:]]))


def _assigns_a_credential(match: re.Match[str], value: str) -> bool:
    """Prose has "the password: a word" and "key=value", so those forms also need a value that looks random."""
    may_be_prose = match["name"].lower() in ("key", "token") or (":" in match["sign"] and not match["quote"])
    return holds_a_credential(match["name"], value) and (not may_be_prose or _RANDOM.fullmatch(value) is not None)


def remember(secrets: Iterable[str]) -> None:
    """Hides these secrets from now on, in messages, logged samples and every library's logger."""
    _redact_log_records()
    _known_secrets.update(secrets)


def known_secrets() -> frozenset[str]:
    """The remembered secrets, and the credentials in the environment variables as they are now."""
    in_variables = (_secrets_in_variable(name, os.environ.get(name, "")) for name in os.environ if name != "PWD")
    return frozenset(_known_secrets).union(*in_variables)


@functools.cache
def _secrets_in_variable(name: str, value: str) -> frozenset[str]:
    found = [userinfo.partition(":")[2] for userinfo in USERINFO.findall(value)]

    def note(secret: str) -> str:
        found.append(secret)
        return secret

    with_credentials_masked(value, note)
    if holds_a_credential(name, value) and not os.path.exists(value):  # messages must still show paths
        found.append(value)
    return frozenset(secret for secret in found if len(secret) >= DISTINCTIVE_LENGTH)


@functools.lru_cache(maxsize=1)
def _pattern_of(secrets: frozenset[str]) -> re.Pattern[str]:
    """Matches each secret, also where it is escaped or encoded. A short one must stand as a word of its own."""
    forms = set()
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET and secret.lower() not in _ORDINARY:
            encoded = secret.encode(errors="replace")
            forms |= {secret, unquote(secret), quote(encoded), quote(encoded, safe=""), quote_plus(encoded)}
            forms |= {repr(secret)[1:-1], json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]}
            forms.add(base64.b64encode(encoded).decode().rstrip("="))
    patterns = [
        re.escape(form) if len(form) >= DISTINCTIVE_LENGTH else rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])"
        for form in sorted(forms, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns) or "(?!)")


def redacted(text: str) -> str:
    """A message without the known secrets, and without the user and password of any URL."""
    return USERINFO.sub(HIDDEN, _pattern_of(known_secrets()).sub(HIDDEN, text))


def without_known_secrets(records: Any) -> Any:
    """A copy of nested records, with the known secrets hidden in every text. Other text stays as it was written."""
    pattern = _pattern_of(known_secrets())

    def copied(value: object) -> object:
        if isinstance(value, dict):
            return {key: copied(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [copied(inner) for inner in value]
        return pattern.sub(HIDDEN, value) if isinstance(value, str) else value

    return copied(records)


@functools.cache  # so that it is done once
def _redact_log_records() -> None:
    """Other libraries log secrets: httpx logs the address of each request, and vLLM logs its options."""
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # logging reports a wrong format by itself
            return record
        clean = redacted(message)
        if clean != message:
            record.msg, record.args = clean, ()
        if isinstance(record.exc_info, tuple) and record.exc_info[1]:  # a formatter uses this text if it is there
            record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
        return record

    logging.setLogRecordFactory(make_redacted_record)
