"""Entity tagging schemes: IOB1, BIO, BIOES, BMES and BILOU, with the scheme letter before or after the entity type."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

log = logging.getLogger("inkmae")

ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
"""Maps the letters of every scheme to those of BIOES."""
MAX_VIOLATIONS_PER_ENTITY = 0.02
"""The rate of annotation errors up to which a file still follows a transition rule."""

_LETTER_FIRST = re.compile(r"(?P<letter>[BIMELSUW])(?:[-_](?P<type>.+))?", re.IGNORECASE | re.DOTALL)
_LETTER_LAST = re.compile(r"(?P<type>.+)[-_](?P<letter>[BIMELSUW])", re.DOTALL)


class EntityTag(NamedTuple):
    """A tag of any scheme, normalized to BIOES."""

    role: str  # B, I, E, S, or O for outside
    type: str = ""


OUTSIDE = EntityTag("O")


@lru_cache(maxsize=1 << 16)
def parse_tag(tag: str) -> EntityTag:
    """Return the role and entity type of `tag`, or `OUTSIDE` if it belongs to no scheme."""
    match = _LETTER_FIRST.fullmatch(tag) or _LETTER_LAST.fullmatch(tag)
    return EntityTag(ROLES[match["letter"].upper()], match["type"] or "") if match else OUTSIDE


def is_entity_scheme(tags: Collection[str]) -> bool:
    """Whether a tag set marks entities, allowing for stray tags. Parts of speech may also be named B, E or S."""
    parsed = [parse_tag(tag) for tag in tags if tag != "O"]
    if typed_count := sum(bool(tag.type) for tag in parsed):
        return typed_count >= len(parsed) / 2
    return OUTSIDE not in parsed and ("O" in tags or EntityTag("B") in parsed)


def is_continuation(previous: EntityTag, current: EntityTag) -> bool:
    """Whether two consecutive tags belong to the same entity."""
    return previous.role in "BI" and current.role in "IE" and previous.type == current.type


def is_valid_start(previous: EntityTag, current: EntityTag) -> bool:
    """The transition rule of BIO and of the schemes with end tags: every entity starts with B or S."""
    return current.role not in "IE" or is_continuation(previous, current)


def is_valid_end(previous: EntityTag, current: EntityTag) -> bool:
    """The transition rule of BIOES, BMES and BILOU: every entity ends with E or S."""
    return previous.role not in "BI" or is_continuation(previous, current)


def is_valid_iob1(previous: EntityTag, current: EntityTag) -> bool:
    """The transition rule of IOB1: B occurs only between two entities of the same type."""
    return current.role != "B" or (previous != OUTSIDE and previous.type == current.type)


TRANSITION_RULES = (is_valid_start, is_valid_end, is_valid_iob1)


def is_rule_followed(rule: Callable[[EntityTag, EntityTag], bool], sentences: Sequence[Sequence[str]]) -> bool:
    """Whether the tag sequences follow a transition rule, up to `MAX_VIOLATIONS_PER_ENTITY`."""
    transitions = Counter(pair for tags in sentences for pair in pairwise(["O", *tags, "O"]))
    violation_count = sum(count for pair, count in transitions.items() if not rule(*map(parse_tag, pair)))
    return violation_count <= MAX_VIOLATIONS_PER_ENTITY * sum(1 for tags in sentences for _ in extract_entities(tags))


def extract_entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield the (type, start, stop) of each entity. As in conlleval, an I tag that continues none starts one."""
    start = 0
    for index, (previous, current) in enumerate(pairwise(map(parse_tag, ["O", *tags, "O"]))):
        if not is_continuation(previous, current):
            if previous != OUTSIDE:
                yield previous.type, start, index
            start = index


def warn_about_stray_tags(sentences: Sequence[Sequence[str]], locations: Sequence[Sequence[str]]) -> None:
    """Log the first tag without a scheme letter, at its entry in `locations`, if the other tags suggest entities."""
    counts = Counter(tag for tags in sentences for tag in tags)
    strays = [tag for tag in counts if tag != "O" and parse_tag(tag) == OUTSIDE]
    is_scheme = is_entity_scheme(counts)
    has_prefixes = any(tag.startswith(("B-", "I-")) and tag[2:3].isalpha() for tag in counts)
    if not (strays and (is_scheme or has_prefixes or counts["O"] > counts.total() / 2)):
        return
    row = next(index for index, tags in enumerate(sentences) if strays[0] in tags)
    location = locations[row][sentences[row].index(strays[0])]
    others = f" (nor are {len(strays) - 1:,} more)" if len(strays) > 1 else ""
    effect = "For entity F1 it counts as O." if is_scheme else "So only accuracy is scored, and no entity F1."
    log.warning('%s: the tag "%s" is neither O nor like B-PER%s. %s', location, strays[0], others, effect)
