"""Decoding of the highest-scoring dependency tree from arc scores.

networkx implements the same algorithm and is the oracle in the tests, but is slower on a sentence than the model.
"""

import numpy as np
from numpy.typing import NDArray


def find_best_tree(scores: NDArray) -> NDArray[np.int64]:
    """Return the highest-scoring dependency tree in which exactly one word attaches to the root.

    Args:
        scores: [words, 1 + words], where `scores[i, j]` is the score of word i + 1 having head j, and 0 is the root.

    Returns:
        The head of each word, as [words].
    """
    word_count = len(scores)
    arcs = np.full((word_count + 1, word_count + 1), -np.inf)
    arcs[1:] = scores
    np.fill_diagonal(arcs, -np.inf)
    heads = find_max_arborescence(arcs)
    if (heads[1:] == 0).sum() > 1:  # penalize root arcs by more than a second one could gain
        arcs[1:, 0] -= word_count * np.ptp(arcs[np.isfinite(arcs)]) + 1
        heads = find_max_arborescence(arcs)
    return heads[1:]


def find_max_arborescence(arcs: NDArray) -> NDArray[np.int64]:
    """Return each node's head in the maximum spanning arborescence of `arcs` [dependent, head], rooted at node 0.

    This is Chu-Liu-Edmonds in quadratic time: follow the best heads, and contract each cycle into its first node.
    """
    arcs = arcs.copy()
    heads = np.zeros(len(arcs), np.int64)
    visited = {0}
    contractions = []
    for start in range(1, len(arcs)):
        path = [] if start in visited else [start]
        while path:
            head = heads[path[-1]] = int(arcs[path[-1]].argmax())
            if head in visited:
                visited.update(path)
                break
            if head not in path:
                path.append(head)
                continue
            cycle = np.array(path[path.index(head) :])
            del path[path.index(head) + 1 :]
            gains = arcs[cycle] - arcs[cycle, heads[cycle], None]  # of attaching a member to a head outside the cycle
            entries = cycle[gains.argmax(0)]  # for each outside head, the best member to attach to it
            exits = cycle[arcs[:, cycle].argmax(1)]  # for each outside word, its best head in the cycle
            contractions.append((cycle, heads[cycle], entries, exits))
            arcs[:, head] = arcs[:, cycle].max(1)
            arcs[head] = gains.max(0)
            arcs[:, cycle[1:]] = arcs[head, head] = -np.inf
            heads[cycle[1:]] = 0
            visited.update(cycle[1:].tolist())
    for cycle, cycle_heads, entries, exits in reversed(contractions):
        outside_head = heads[cycle[0]]
        heads = np.where(heads == cycle[0], exits, heads)
        heads[cycle] = cycle_heads
        heads[entries[outside_head]] = outside_head
    return heads
