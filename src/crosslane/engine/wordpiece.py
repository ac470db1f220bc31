"""A native fast path for BERT's tokenizer, which otherwise caps the GPU at a fifth of its rate.

That tokenizer never looks across white space. So the native code takes the stretches that are
printable ASCII, where the rules are few, and leaves every other one to `tokenizers`. The ids are
the same.
"""

from tokenizers import Tokenizer
from tokenizers.models import WordPiece as WordPieceModel
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from crosslane.engine._wordpiece import Pieces, WordPiece

_MAX_ADDED_TOKENS = 64  # each is searched for in turn


def native_wordpiece(tokenizer: Tokenizer) -> WordPiece | None:
    """None unless the tokenizer is exactly BERT's kind."""
    model, normalizer = tokenizer.model, tokenizer.normalizer
    if not (
        isinstance(model, WordPieceModel)
        and model.continuing_subword_prefix.isascii()
        and isinstance(normalizer, BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, BertPreTokenizer)
    ):
        return None

    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    reserved = {
        form.lower() for token in added for form in (token, normalizer.normalize_str(token))
    }
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    if (
        len(added) > _MAX_ADDED_TOKENS
        or any(token.split() != [token] for token in reserved)  # it could span white space
        or model.unk_token not in vocabulary
    ):
        return None

    prefix = model.continuing_subword_prefix
    pieces = [(piece, id_) for piece, id_ in vocabulary.items() if piece.isascii()]
    continuations = [(p.removeprefix(prefix), id_) for p, id_ in pieces if p.startswith(prefix)]
    return WordPiece(
        Pieces(pieces),
        Pieces(continuations),
        vocabulary[model.unk_token],
        model.max_input_chars_per_word,
        normalizer.lowercase,
        sorted(reserved),
    )
