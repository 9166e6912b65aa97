"""Rules that weigh the sources of a blend."""

import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from numbers import Rational, Real

from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError

RULES = '"tokens", "temperature:T" or "neox[:ALPHA]"'
_NEOX_ALPHA = 0.3


def exact(name: str, weight: object) -> Fraction:
    """A source's weight as a fraction. A float counts as the decimal that prints, so 0.1 to 0.2 is exactly 1 to 2."""
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise ConfigError(f"the weight of {name!r} must be a finite number, not negative; got {weight!r}.")
    if isinstance(weight, Rational):
        return Fraction(int(weight.numerator), int(weight.denominator))
    return Fraction(repr(float(weight)))


def by_rule(rule: str, corpora: Mapping[str, Corpus]) -> dict[str, float]:
    """A weight for each corpus, by one of `RULES`."""
    if rule == "tokens":
        return {source: corpus.num_tokens for source, corpus in corpora.items()}
    name, _, text = rule.partition(":")
    parameter = _number_or_nan(text)
    if rule == "neox":
        weights = _as_in_neox(corpora.values(), _NEOX_ALPHA)
    elif name == "neox" and 0 <= parameter < math.inf:
        weights = _as_in_neox(corpora.values(), parameter)
    elif name == "temperature" and 0 < parameter < math.inf:
        weights = _at_temperature(corpora.values(), parameter)
    else:
        raise ConfigError(f"a rule for weights is {RULES}, with a positive T; got {rule!r}.")
    # The last bit of a power differs between maths libraries, and the order must not: keep ten digits.
    total = math.fsum(weights)
    return {source: float(f"{weight / total:.9e}") for source, weight in zip(corpora, weights, strict=True)}


def _at_temperature(corpora: Collection[Corpus], temperature: float) -> list[float]:
    """The token count to the power 1 / temperature."""
    largest = max(corpus.num_tokens for corpus in corpora)
    return [(corpus.num_tokens / largest) ** (1 / temperature) for corpus in corpora]


def _as_in_neox(corpora: Collection[Corpus], alpha: float) -> list[float]:
    """GPT-NeoX's p^alpha x (1 - p), where p is a corpus's share of the documents."""
    if len(corpora) == 1:
        return [1.0]
    total = sum(len(corpus) for corpus in corpora)
    shares = [len(corpus) / total for corpus in corpora]
    return [share**alpha * (1 - share) for share in shares]


def _number_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
