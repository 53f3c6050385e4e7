"""Keeping credentials out of messages and logs. `config/secrets.py` finds them in a config."""

import logging
import re
from urllib.parse import quote, unquote

HIDDEN = "<hidden>"
USERINFO = re.compile(r"(?<=://)(?:[^\s/?]*|[^\s/:]*:(?!\d+[/?])\S*)(?=@)")
_SHORTEST_SECRET = 4  # a shorter one would be found in every message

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

_known_secrets: set[str] = set()


def names_a_credential(name: str) -> bool:
    """Whether a key or variable is named like a credential: `api_key` and `authToken` are, and `eos_token` is not."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    words = re.findall(r"[a-z]+", snake_case)
    if _ANYWHERE & set(words):
        return True
    if not words or words[-1] not in _AS_LAST_WORD:
        return False
    return len(words) == 1 or words[-2] not in _INNOCENT


def remember(secret: str) -> None:
    """From now on, `redacted` and every library's logger hide this secret, also where it is quoted or escaped."""
    if len(secret) < _SHORTEST_SECRET:
        return
    if not _known_secrets:
        _redact_log_records()
    _known_secrets.update([secret, unquote(secret), quote(secret, safe="", errors="replace"), repr(secret)[1:-1]])


def redacted(text: str) -> str:
    """`text` without the remembered secrets, and without the user and password of any URL."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return USERINFO.sub(HIDDEN, text)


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
        return record

    logging.setLogRecordFactory(make_redacted_record)
