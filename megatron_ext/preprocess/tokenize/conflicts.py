"""Where a tokenizer's files disagree, or what they come to looks wrong. Each function yields the texts of warnings."""

from collections.abc import Iterator

from megatron_ext.preprocess.tokenize.base import Tokenizer
from megatron_ext.preprocess.tokenize.folder import Reading
from megatron_ext.preprocess.tokenize.outline import Outline
from megatron_ext.preprocess.tokenize.settings import Claim, FolderSettings

_MOST_SHOWN = 3


def about_added_tokens(outline: Outline, settings: FolderSettings, reading: Reading, main_file: str) -> Iterator[str]:
    """The tokens that do not have the id that a file gives them."""
    claims = [Claim(main_file, token.content, token.id) for token in outline.added_tokens] + settings.claims
    added = {token.content for token in reading.added_tokens}
    faults = []
    for claim in claims:
        actual = reading.vocabulary.get(claim.content)
        if claim.content not in added:
            stated = actual if claim.id is None else claim.id
            number = "" if stated is None else f" ({stated})"
            faults.append(f"{claim.content!r}{number} of {claim.file} is no added token, as another file overrides it")
        elif claim.id not in (None, actual):
            faults.append(f"{claim.content!r} has id {actual}, though {claim.file} says {claim.id}")
    if faults:
        more = f"; and {len(faults) - _MOST_SHOWN} more" if len(faults) > _MOST_SHOWN else ""
        yield f"{'; '.join(faults[:_MOST_SHOWN])}{more}. Added tokens are numbered on from the vocabulary, with no gap."


def about_end_token(
    tokenizer: Tokenizer, outline: Outline, settings: FolderSettings, reading: Reading
) -> Iterator[str]:
    """Another file names another EOS token, or no vocabulary has it."""
    end = tokenizer.eod_token
    if end is None:
        return
    for file, claim in settings.end_claims:
        if isinstance(claim, str):
            if reading.vocabulary.get(claim) == end:
                continue
            other = tokenizer.show(reading.vocabulary[claim]) if claim in reading.vocabulary else repr(claim)
        elif end in claim:
            continue
        else:
            other = " or ".join(map(tokenizer.show, claim))
        yield f"the EOS token is {tokenizer.show(end)}, but {file} names {other}. --eod-token chooses another."
    listed = {token.content for token in [*outline.added_tokens, *settings.numbered.values()]}
    is_new = any(token.id == end and token.content not in listed for token in reading.added_tokens)
    if is_new and end >= len(outline.model.vocab) and tokenizer.token_text(end) not in outline.model.vocab:
        yield f"the EOS token {tokenizer.show(end)} is in no vocabulary, and got a new id. Is it misspelt?"


def about_steps(tokenizer: Tokenizer, outline: Outline, settings: FolderSettings, reading: Reading) -> Iterator[str]:
    """The settings ask for other tokens around a text, or another prefix, than the tokenizer has."""
    roles = settings.tokens_by_role()
    sides = [
        ("bos_token", settings.add_bos_token, reading.frame.start, "before"),
        ("eos_token", settings.add_eos_token, reading.frame.end, "after"),
    ]
    for role, wanted, actual, place in sides:
        named = reading.vocabulary.get(roles[role].content) if role in roles else None
        does = f"the tokenizer puts {', '.join(map(tokenizer.show, actual)) or 'nothing'} {place} each text"
        if wanted is not None and wanted != bool(actual):
            token = "" if named is None else f" Its {role} is {tokenizer.show(named)}."
            yield f"tokenizer_config.json sets add_{role} to {str(wanted).lower()}, but {does}.{token}"
        elif wanted and named is not None and named not in actual:
            yield f"the {role} is {tokenizer.show(named)}, but {does}."
    added = {token.id for token in reading.added_tokens}
    for number in reading.frame.ids:
        if number not in added and tokenizer.token_text(number) is None:
            yield f"tokenizer.json puts id {number} into each text, and no token has that id."


def about_overruled(
    tokenizer: Tokenizer, written: Reading, settings: FolderSettings, reading: Reading
) -> Iterator[str]:
    """The settings win over what the folder's own tokenizer.json states."""
    if reading.frame != written.frame:
        theirs, ours = (", ".join(map(tokenizer.show, each.frame.ids)) or "nothing" for each in (written, reading))
        yield f"tokenizer.json puts {theirs} around each text, but {settings.family}Tokenizer puts {ours}, which holds."
    if reading.add_prefix_space != written.add_prefix_space:
        yield "tokenizer_config.json and tokenizer.json differ in add_prefix_space, and the first holds."


def about_size(tokenizer: Tokenizer, settings: FolderSettings) -> Iterator[str]:
    """The model of this folder has no row for the last token."""
    if settings.model_vocab_size is not None and settings.model_vocab_size < tokenizer.vocab_size:
        yield (
            f"config.json has a vocab_size of {settings.model_vocab_size}, "
            f"which does not hold the token {tokenizer.show(tokenizer.vocab_size - 1)}."
        )
