"""Rule-based word tokenization that follows the conventions of treebanks.

Punctuation, English clitics and French and Italian elisions become separate words. Numbers, addresses, hashtags and
initials are not split. Unspaced scripts are split into characters, which compounds from the training file merge again.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts without spaces between words, as the content of a regex character class."""
MAX_COMPOUNDS = 30_000
MAX_COMPOUND_PIECES = 12

_LETTER = rf"[[\w\u00ad\u2060\u180e]--[{UNSPACED}_]]"
_CLITIC = rf"(?i:n['’]t|['’](?:s|m|d|re|ve|ll))(?!{_LETTER})"
_ADDRESS = rf"[^\s<>\"“”«»{UNSPACED}\u3000-\u303f\uff00-\uffef]"
_VISIBLE_CHARACTER = regex.compile(r"[^\s\p{Default_Ignorable_Code_Point}]")
_PIECE = regex.compile(  # a token before compounds are merged, such as a Chinese character
    "|".join(
        [
            rf"(?i:https?://|ftp://|www\.){_ADDRESS}*[\w/=#&&{_ADDRESS}]",
            r"[A-Za-z0-9][A-Za-z0-9._+-]{0,63}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+",
            r"(?:[A-Za-z0-9-]{1,63}\.){1,4}(?:com|org|net|edu|gov)\b",
            rf"(?<!\w)[@#](?=\p{{L}}){_LETTER}(?:{_LETTER}|_)*",
            rf"(?:[\p{{Lu}}\p{{Ll}}]\.){{2,}}(?!{_LETTER})",  # U.S., e.g.
            r"(?:Mrs?|Ms|Dr|Prof|St|Jr|vs|[\p{Lu}--I])\.(?=\s+\w)",
            r"\d+(?:[.,:/\u066b\u066c]\d+)+|\d{3,4}-\d\d+-\d\d+",
            _CLITIC,
            r"(?i:can(?=not\b)|gon(?=na\b)|wan(?=na\b))",
            r"(?:(?i:[cjlmnst]|qu|un|(?:d|n|s)[aeu]ll|all)|d|D(?=.\p{Ll}))['’](?=(?i:[aeiouyhàâéèêîôœ]))",  # l'eau
            rf"{_LETTER}(?:(?!{_CLITIC})['’_&\u05f4\u202f]?{_LETTER})*",
            r"[\p{Katakana}\u30fc\uff70\uff9e\uff9f\p{M}]+",
            r"[\u0e40-\u0e44\u0ec0-\u0ec4]?[\p{Thai}\p{Lao}&&\p{L}][\p{M}\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3]*",
            r"(?<!\S)[:;=]-?[()DP](?!\w)",
            r"[!?]+|\.+|-+|\*+|_+|=+|``|''|…+|—+",
            r"(?!\s)\X",
        ]
    ),
    regex.VERSION1,
)


def hash_word(word: str) -> str:
    """Return a case-insensitive hash, which a model stores so that it does not expose names from its training file."""
    return hashlib.blake2b(word.lower().encode(errors="surrogatepass"), digest_size=6).hexdigest()


def tokenize(text: str, compounds: frozenset[str] = frozenset()) -> list[str]:
    """Split `text` into words, greedily merging the longest sequence of pieces whose hash is in `compounds`.

    A text of only whitespace and invisible characters, such as U+200B, has no words.
    """
    spans = [piece.span() for piece in _PIECE.finditer(text)] if _VISIBLE_CHARACTER.search(text) else []
    words = []
    index = 0
    while index < len(spans):
        start = spans[index][0]
        ends = range(min(index + MAX_COMPOUND_PIECES, len(spans)) - 1, index, -1) if compounds else ()
        index = next((end for end in ends if hash_word(text[start : spans[end][1]]) in compounds), index)
        words.append(text[start : spans[index][1]])
        index += 1
    return words


def find_compounds(sentences: Iterable[Sequence[str]]) -> list[str]:
    """Return the sorted hashes of the words that the rules would split, but `sentences` do not.

    A word qualifies if it occurs unsplit at least twice, and more often than split. Such words are abbreviations,
    hyphenated words, Vietnamese words with spaces, and most words of unspaced scripts. Words with a digit or an @ are
    excluded, because the hashes are saved with the model and might reveal telephone numbers or addresses.
    """
    sentences = list(sentences)
    counts = Counter(word for sentence in sentences for word in sentence)
    unsplit_counts: Counter[str] = Counter()
    for word, count in counts.items():
        if 1 < len(_PIECE.findall(word)) <= MAX_COMPOUND_PIECES and not regex.search(r"[\d@\t\n\r]", word):
            unsplit_counts[word.lower()] += count
    joined = {word: word.replace(" ", "") for word, count in unsplit_counts.most_common(MAX_COMPOUNDS) if count > 1}
    candidates = set(joined.values())
    split_counts: Counter[str] = Counter()
    for sentence in sentences if candidates else ():
        words = [word.lower().replace(" ", "") for word in sentence]
        for index, word in enumerate(words):
            ngrams = accumulate(words[index + 2 : index + 4], initial=word + "".join(words[index + 1 : index + 2]))
            split_counts.update(ngram for ngram in ngrams if ngram != word and ngram in candidates)
    return sorted(hash_word(word) for word in joined if unsplit_counts[word] > split_counts[joined[word]])
