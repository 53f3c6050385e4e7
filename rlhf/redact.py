"""Keeping credentials out of messages and logs. `config/secrets.py` finds them in a config."""

import logging
import re
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "<hidden>"
USERINFO = re.compile(r"(?<=://)(?:[^\s/?]*|[^\s/:]*:(?!\d+[/?])\S*)(?=@)")
_SHORTEST_SECRET = 4  # a shorter one would be found in every message

_ALWAYS = {"password", "passwd", "passphrase", "secret", "credential", "credentials", "authorization", "apikey"}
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

_known: set[str] = set()


def names_a_credential(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if _ALWAYS & set(words):
        return True
    return bool(words) and words[-1] in _AS_LAST_WORD and not _INNOCENT & set(words[-2:-1])


def remember(secret: str) -> None:
    """From now on `redacted` takes it out, and so does every library's logger."""
    if len(secret) < _SHORTEST_SECRET:
        return
    if not _known:
        _redact_log_records()
    _known.update([secret, unquote(secret), quote(secret, safe="", errors="replace"), repr(secret)[1:-1]])


def redacted(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return USERINFO.sub(HIDDEN, text)


def _redact_log_records() -> None:
    """httpx logs each address that it asks, and vLLM its options."""
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # logging reports a wrong format by itself
            return record
        if (clean := redacted(message)) != message:
            record.msg, record.args = clean, ()
        return record

    logging.setLogRecordFactory(make_redacted_record)
