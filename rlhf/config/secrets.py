"""The one place where a config becomes text, and so where its secrets are left out. docs/running.md has the rule."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import OmegaConf

from rlhf.config.schema import FREE_FORM, MAY_HOLD_SECRETS, Config
from rlhf.utils.redact import (
    DISTINCTIVE_LENGTH,
    HIDDEN,
    USERINFO,
    holds_a_credential,
    names_a_credential,
    remember,
    with_credentials_masked,
)

_URL = re.compile(r"[a-zA-Z][\w+.-]*://\S+")
_QUERY_VALUE = re.compile(r"(?<=[?&#])(?:(?P<name>[^=&#\s]*)=)?(?P<value>[^&#\s]+)")
_TOKEN = re.compile(r"\b(?:sk-|hf_|gh[pous]_|github_pat_|xox[bp]-|AKIA|AIza|(?<=Bearer ))[\w.~+/=-]{16,}")
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)[^}]*\}")
_SCHEME_WORD = re.compile(r"^(?:Bearer|Basic|Token) ", re.IGNORECASE)
_MAX_PLAIN_NUMBER = 999  # under a key that is named like a credential, a larger integer may be a PIN

# Takes a secret and whether it is surely a credential, and returns the text to write in the secret's place.
Mask = Callable[[str, bool], str]


def variables_in(unresolved: object) -> dict[str, str]:
    """The environment variables that a config reads, with their values."""
    return {name: os.environ[name] for name in _VARIABLE.findall(str(unresolved)) if os.environ.get(name)}


def remember_secrets(values: object, variables: Mapping[str, str]) -> None:
    """Tells `redacted` of a config's secrets, so that no message shows them, not even another library's."""

    def remember_and_hide(secret: str, is_credential: bool) -> str:
        if is_credential:
            without_scheme = _SCHEME_WORD.sub("", secret)
            password = secret.partition(":")[2]
            remember([secret, without_scheme, password])
        elif len(secret) >= DISTINCTIVE_LENGTH and not os.path.exists(secret):  # messages must still show paths
            remember([secret])
        return HIDDEN

    _Masker(remember_and_hide, variables).masked(values)
    _with_other_credentials_masked(values, remember_and_hide)
    remember([])  # the environment's credentials need the libraries' loggers watched too


def shown(config: Config) -> dict[str, object]:
    """The config as JSON values, without secrets. A secret from an environment variable is a reference to it."""
    return _with_references(config.model_dump(mode="json"), config.variables)


def as_yaml(config: Config) -> str:
    """The text of a run's config.yaml, which `load_config` can read again."""
    values = {key: _escaped(value) for key, value in config.model_dump(mode="json").items()}
    return OmegaConf.to_yaml(OmegaConf.create(_with_references(values, config.variables)))


def shown_from_file(values: Any) -> Any:
    """The parsed YAML of a run's config.yaml, without the secrets that an earlier release may have left in it."""
    remember_secrets(values, {})  # that run's samples may quote them

    def mask(secret: str, is_credential: bool) -> str:
        return secret if _is_a_reference(secret) else HIDDEN

    return _with_other_credentials_masked(_Masker(mask, {}).masked(values), mask)


def comparable(values: Mapping[str, object], config: Config) -> dict[str, Any]:
    """`values`, which come from `config`, in the form in which two jobs are compared.

    Credentials are dropped, since they may change. Any other secret becomes a hash, since it may not.
    """

    def mask(secret: str, is_credential: bool) -> str:
        if is_credential:
            return ""
        short_hash = hashlib.blake2b(secret.encode(errors="replace"), digest_size=3).hexdigest()  # too short to invert
        return f"<hidden {short_hash}>"

    return without_credentials(_Masker(mask, config.variables, drops_credentials=True).masked_mapping(values))


def without_credentials(facts: Mapping[str, object]) -> dict[str, Any]:
    """Drops the credentials that an earlier release's `comparable` left in `facts`. Today's facts stay as they are."""
    return _with_other_credentials_masked(facts, lambda *_: "")


def _with_references(values: Mapping[str, object], variables: Mapping[str, str]) -> dict[str, object]:
    """Replaces each secret with a reference to the environment variable that it came from, or else hides it."""
    longest_first = sorted(variables.items(), key=lambda pair: -len(pair[1]))

    def mask(secret: str, is_credential: bool) -> str:
        if _is_a_reference(secret):
            return secret
        for name, value in longest_first:
            as_typed = secret.replace(value, f"${{oc.env:{name}}}")
            if value in secret and _is_a_reference(as_typed):
                return as_typed
        return HIDDEN

    return _with_other_credentials_masked(_Masker(mask, variables).masked_mapping(values), mask)


def _is_a_reference(text: str) -> bool:
    """Whether the secret part of `text` is a reference, as in `Bearer ${oc.env:KEY}` or `user:${oc.env:PASSWORD}`."""
    return re.fullmatch(rf"(?:[\w.-]+:)?{_VARIABLE.pattern}", _SCHEME_WORD.sub("", text)) is not None


def _with_other_credentials_masked(value: Any, mask: Mask, path: tuple[str, ...] = ()) -> Any:
    """Masks the credentials that `_Masker` does not know, such as those inside a text. One masked as "" loses its key.

    This pass changes nothing when it is repeated, so it can bring a stored run's facts up to date.
    """
    if isinstance(value, Mapping):
        masked = {
            key: _with_other_credentials_masked(inner, mask, (*path, *str(key).split(".")))
            for key, inner in value.items()
        }
        return {key: inner for key, inner in masked.items() if inner != "" or value[key] == ""}
    if isinstance(value, list | tuple):  # in a command's words, a flag names the word after it
        flags = [(word,) if str(word).startswith("--") and "=" not in str(word) else () for word in ("", *value)]
        return [
            _with_other_credentials_masked(item, mask, (*path, *flag)) for item, flag in zip(value, flags, strict=False)
        ]
    can_be_secret = (isinstance(value, str) and value) or (type(value) is int and value > _MAX_PLAIN_NUMBER)
    if not can_be_secret or not any(key in MAY_HOLD_SECRETS for key in path):
        return value
    if any(holds_a_credential(key, str(value)) for key in _user_keys(path)):
        return mask(str(value), True)
    return with_credentials_masked(value, lambda secret: mask(secret, True)) if isinstance(value, str) else value


class _Masker:
    """Finds the secrets in nested values, and replaces each with what `mask` returns for it.

    Stored runs hold what it made of their configs, so new rules go in `_with_other_credentials_masked`.
    """

    def __init__(self, mask: Mask, variables: Mapping[str, str], drops_credentials: bool = False) -> None:
        self._mask = mask
        self._variables = variables
        self._drops_credentials = drops_credentials  # whether what is masked as "" loses its key too

    def masked(self, value: object, path: tuple[str, ...] = ()) -> object:
        """`path` is the keys that lead to `value`."""
        if isinstance(value, dict):
            return self.masked_mapping(value, path)
        if isinstance(value, list | tuple):
            return [self.masked(item, path) for item in value]
        user_keys = _user_keys(path)
        is_credential = any(names_a_credential(key) for key in user_keys)
        if is_credential and type(value) is int and value > _MAX_PLAIN_NUMBER:
            return self._mask(str(value), True)
        if not isinstance(value, str):
            return value
        if is_credential:
            return self._mask(str(value), True) if value else value
        if "headers" in user_keys:
            return self._mask(value, bool(_SCHEME_WORD.match(value)))
        return self._masked_text(value, may_be_secret=any(key in MAY_HOLD_SECRETS for key in path))

    def masked_mapping(self, values: Mapping[str, object], path: tuple[str, ...] = ()) -> dict[str, object]:
        result = {}
        for key, value in values.items():
            masked = self.masked(value, (*path, *str(key).split(".")))
            is_dropped = self._drops_credentials and masked == "" and value != ""
            if not is_dropped:
                result[key] = masked
        return result

    def _masked_text(self, text: str, may_be_secret: bool) -> str:
        is_one_url = _URL.fullmatch(text) is not None
        text = _URL.sub(lambda url: self._masked_url(url[0], hides_whole_query=is_one_url), text)
        for name, value in self._variables.items():
            is_credential = names_a_credential(name)
            if not (may_be_secret or is_credential):
                continue
            if text == value:
                return self._mask(value, is_credential)
            if value in text and len(value) >= DISTINCTIVE_LENGTH:
                text = text.replace(value, self._mask(value, is_credential))
        if may_be_secret:
            text = _TOKEN.sub(lambda token: self._mask(token[0], True), text)
        return text

    def _masked_url(self, url: str, hides_whole_query: bool) -> str:
        def masked_parameter(match: re.Match[str]) -> str:
            is_credential = names_a_credential(match["name"] or "") or self._is_credential_variable(match["value"])
            if not (is_credential or hides_whole_query):
                return match[0]
            masked = self._mask(match["value"], is_credential)
            if not masked:
                return ""
            return match[0].removesuffix(match["value"]) + masked

        url = USERINFO.sub(lambda userinfo: self._mask(userinfo[0], True), url).replace("://@", "://")
        url = _QUERY_VALUE.sub(masked_parameter, url)
        if self._drops_credentials:  # a dropped parameter leaves its separator behind
            url = re.sub(r"(?<=[?&])&+", "", url).rstrip("?&")
        return url

    def _is_credential_variable(self, text: str) -> bool:
        """Whether `text` is the value of an environment variable that is named like a credential."""
        return any(value == text and names_a_credential(name) for name, value in self._variables.items())


def _user_keys(path: tuple[str, ...]) -> tuple[str, ...]:
    """The keys in `path` that the user chose, which are those inside a free-form mapping such as reward.kwargs.

    Our own reward.api_key counts as one too.
    """
    for index, key in enumerate(path):
        if key in FREE_FORM:
            return path[index + 1 :]
    return path[-1:] if path[-1:] == ("api_key",) else ()


def _escaped(value: object) -> object:
    """Escapes `${`, so that resolved text is not read as an interpolation when the file is loaded again."""
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value
