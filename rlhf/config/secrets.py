"""The one place where a config becomes text, and so where its secrets are left out. docs/running.md has the rule."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import OmegaConf

from rlhf.config.schema import FREE_FORM, MAY_HOLD_SECRETS, Config
from rlhf.redact import HIDDEN, USERINFO, names_a_credential, remember

_URL = re.compile(r"[a-zA-Z][\w+.-]*://\S+")
_QUERY_VALUE = re.compile(r"(?<=[?&#])(?:(?P<name>[^=&#\s]*)=)?(?P<value>[^&#\s]+)")
_TOKEN = re.compile(r"\b(?:sk-|hf_|gh[pous]_|github_pat_|xox[bp]-|AKIA|AIza|(?<=Bearer ))[\w.~+/=-]{16,}")
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)[^}]*\}")
_SCHEME_WORD = re.compile(r"^(?:Bearer|Basic|Token) ", re.IGNORECASE)

# From a secret, and whether it is surely a credential: the text to write in its place.
Mask = Callable[[str, bool], str]


def variables_in(unresolved: Any) -> dict[str, str]:
    """The environment variables that a config reads, with their values."""
    return {name: os.environ[name] for name in _VARIABLE.findall(str(unresolved)) if os.environ.get(name)}


def remember_secrets(values: Any, variables: Mapping[str, str]) -> None:
    """So that no message shows them, whoever words it."""

    def noting(secret: str, is_credential: bool) -> str:
        if is_credential:
            for part in {secret, _SCHEME_WORD.sub("", secret), secret.partition(":")[2]}:
                remember(part)
        elif len(secret) >= 8 and not os.path.exists(secret):  # `true`, or a folder, would blot out other messages
            remember(secret)
        return HIDDEN

    _Masker(noting, variables).masked(values)
    for name in ("HF_TOKEN", "WANDB_API_KEY"):
        remember(os.environ.get(name, ""))


def shown(config: Config) -> dict[str, Any]:
    """As JSON values. A secret that came from an environment variable is the reference to that variable."""
    return _shown(config.model_dump(mode="json"), config.variables)


def as_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(_shown(_escaped(config.model_dump(mode="json")), config.variables)))


def shown_from_file(values: Any) -> Any:
    """For a config.yaml, which in formats 1 and 2 may hold secrets."""
    return _Masker(lambda secret, _: secret if _is_a_reference(secret) else HIDDEN, {}).masked(values)


def comparable(values: Any, config: Config) -> Any:
    """`values` of `config` for telling two jobs apart. A credential may change, and any other hidden value may not."""

    def mask(secret: str, is_credential: bool) -> str:
        short_hash = hashlib.blake2b(secret.encode(errors="replace"), digest_size=3).hexdigest()  # too short to invert
        return "" if is_credential else f"<hidden {short_hash}>"

    return _Masker(mask, config.variables, drops_credentials=True).masked(values)


def _shown(values: Any, variables: Mapping[str, str]) -> Any:
    def mask(secret: str, _: bool) -> str:
        for name, value in sorted(variables.items(), key=lambda pair: -len(pair[1])):
            if value in secret and _is_a_reference(typed := secret.replace(value, f"${{oc.env:{name}}}")):
                return typed
        return HIDDEN

    return _Masker(mask, variables).masked(values)


def _is_a_reference(text: str) -> bool:
    """Whether all that is secret in it is a reference, as in `Bearer ${oc.env:KEY}` or `user:${oc.env:PASSWORD}`."""
    return re.fullmatch(rf"(?:[\w.-]+:)?{_VARIABLE.pattern}", _SCHEME_WORD.sub("", text)) is not None


class _Masker:
    def __init__(self, mask: Mask, variables: Mapping[str, str], drops_credentials: bool = False) -> None:
        self._mask, self._variables, self._drops_credentials = mask, variables, drops_credentials

    def masked(self, value: Any, path: tuple[str, ...] = ()) -> Any:
        if isinstance(value, dict):
            inner = {key: self.masked(each, (*path, *str(key).split("."))) for key, each in value.items()}
            is_dropped = {key: self._drops_credentials and inner[key] == "" != value[key] for key in value}
            return {key: each for key, each in inner.items() if not is_dropped[key]}
        if isinstance(value, list | tuple):
            return [self.masked(each, path) for each in value]
        own_keys = next((path[place + 1 :] for place, key in enumerate(path) if key in FREE_FORM), None)
        is_credential = any(map(names_a_credential, own_keys or ()))
        if is_credential and (isinstance(value, str) or (type(value) is int and value > 999)):
            return self._mask(str(value), True) if value else value
        if not isinstance(value, str):
            return value
        if "headers" in (own_keys or ()):
            return self._mask(value, bool(_SCHEME_WORD.match(value)))
        return self._text(value, may_be_secret=any(key in MAY_HOLD_SECRETS for key in path))

    def _text(self, text: str, may_be_secret: bool) -> str:
        is_one_url = _URL.fullmatch(text) is not None
        text = _URL.sub(lambda url: self._url(url[0], hides_whole_query=is_one_url), text)
        for name, value in self._variables.items():
            if text == value and (may_be_secret or names_a_credential(name)):
                return self._mask(value, names_a_credential(name))
            if value in text and len(value) >= 8 and (may_be_secret or names_a_credential(name)):
                text = text.replace(value, self._mask(value, names_a_credential(name)))
        return _TOKEN.sub(lambda token: self._mask(token[0], True), text) if may_be_secret else text

    def _url(self, url: str, hides_whole_query: bool) -> str:
        def query_value(match: re.Match[str]) -> str:
            is_credential = names_a_credential(match["name"] or "") or any(
                value == match["value"] and names_a_credential(name) for name, value in self._variables.items()
            )
            if not (is_credential or hides_whole_query):
                return match[0]
            masked = self._mask(match["value"], is_credential)
            return match[0].removesuffix(match["value"]) + masked if masked else ""

        url = USERINFO.sub(lambda userinfo: self._mask(userinfo[0], True), url).replace("://@", "://")
        url = _QUERY_VALUE.sub(query_value, url)
        return re.sub(r"(?<=[?&])&+", "", url).rstrip("?&") if self._drops_credentials else url


def _escaped(value: Any) -> Any:
    """Resolved text must not be read as an interpolation when the file is loaded again."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value
