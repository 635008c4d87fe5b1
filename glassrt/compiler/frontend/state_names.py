"""Pairs the inputs and outputs that are state, by the names that exporters give them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from glassrt.support.abridging import abridged
from glassrt.support.errors import BuildError

_OLD = {"past", "prev", "previous", "old", "initial", "init", "in", "input"}
_NEW = {"present", "new", "next", "updated", "out", "output", "r"}
# "input_ids" and "output_ids" are no pair, so the other markers need one of these words.
_STATE_WORDS = {"past", "present", "state", "states", "cache", "caches", "cached", "kv", "h", "c"}
_WHOLE_NAMES = {"state": "staten", "h": "hn", "c": "cn", "h0": "hn", "c0": "cn"}
_WHOLE_NAMES |= {"h_0": "h_n", "c_0": "c_n"}


def state_pairs(given: object, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """The output for each input that is state. `given` is "auto", such a dict, or None."""
    if given is None:
        return {}
    if isinstance(given, str) and given.strip().lower() == "auto":
        if found := _by_usual_names(inputs, outputs):
            return found
        raise BuildError(
            f"state='auto' found no input and output that are named as a pair, among "
            f"{abridged(str(list(inputs)))} and {abridged(str(list(outputs)))}; "
            "give state={input: output}"
        )
    if not isinstance(given, Mapping):
        raise BuildError(f"state must be 'auto' or a dict of outputs by input, not {given!r}")
    for kind, names, known in (("input", given, inputs), ("output", given.values(), outputs)):
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise BuildError(
                    f'state names the {kind} "{name}", but the {kind}s are '
                    + abridged(str(list(known)))
                )
    return {name: given[name] for name in inputs if name in given}


def _by_usual_names(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    by_stem: dict[tuple[str, ...], list[str]] = {}
    for name in outputs:
        if not _NEW.isdisjoint(_words(name)):
            by_stem.setdefault(_stem(name), []).append(name)
    marked = {_stem(name) for name in inputs if not _OLD.isdisjoint(_words(name))}
    for name in inputs:
        if _stem(name) in marked and _OLD.isdisjoint(_words(name)):  # "key" beside "past_key"
            continue
        whole = _WHOLE_NAMES.get(name.lower())
        matches = by_stem.get(_stem(name)) or [x for x in outputs if x.lower() == whole]
        words = {word for each in (name, *matches) for word in _words(each)}
        is_state = not _STATE_WORDS.isdisjoint(words) and not words >= {"hidden", "states"}
        if len(matches) == 1 and (whole or is_state):
            found[name] = matches[0]
    # Where the caches come back as new_x, so does a count such as processed_lens.
    if any(new == f"new_{old}" for old, new in found.items()):
        found |= {name: f"new_{name}" for name in inputs if f"new_{name}" in outputs}
    return {name: found[name] for name in inputs if name in found}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def _stem(name: str) -> tuple[str, ...]:
    name = re.sub(r"(past|present)_key_values?(?![a-z])", r"\1", name.lower())
    return tuple(word for word in _words(name) if word not in _OLD | _NEW)
