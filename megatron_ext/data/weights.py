"""Rules that weigh the sources of a blend."""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Rational, Real

from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError

RULES = '"tokens", "temperature:T" or "neox[:ALPHA]"'


def exact(name: str, weight: object) -> Fraction:
    """A float counts as the decimal that prints, so 0.1 and 0.2 make the order of 1 and 2."""
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ConfigError(f"the weight of {name!r} must be a finite number, not negative; got {weight!r}.")
    if isinstance(weight, Rational):
        return Fraction(int(weight.numerator), int(weight.denominator))
    return Fraction(repr(float(weight)))


def by_rule(rule: str, corpora: Mapping[str, Corpus]) -> dict[str, float]:
    """Weigh by token count, by that count to the power 1/T, or as GPT-NeoX does by document count."""
    name, colon, text = rule.partition(":")
    value = _number(text) if colon else 0.3 if name == "neox" else None
    if rule == "tokens":
        return {source: corpus.num_tokens for source, corpus in corpora.items()}
    if name == "temperature" and value is not None and 0 < value < math.inf:
        most = max(corpus.num_tokens for corpus in corpora.values())
        raw = [(corpus.num_tokens / most) ** (1 / value) for corpus in corpora.values()]
    elif name == "neox" and value is not None and 0 <= value < math.inf:
        total = sum(map(len, corpora.values()))
        shares = [len(corpus) / total for corpus in corpora.values()]
        raw = [share**value * (1 - share) for share in shares] if len(shares) > 1 else [1.0]
    else:
        raise ConfigError(f"a rule for weights is {RULES}, with a positive T; got {rule!r}.")
    # The last bit of a power differs between maths libraries, and the order must not.
    return {source: float(f"{weight / math.fsum(raw):.9e}") for source, weight in zip(corpora, raw, strict=True)}


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
