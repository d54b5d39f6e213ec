"""Maximum spanning tree decoding, with networkx as the oracle."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inkmae.tasks.heads.spanning_tree import find_best_tree


def compute_best_total(scores, root):
    """Return networkx's best total score with word `root` as the root's only child."""
    words = range(1, len(scores) + 1)
    arcs = [(j, i, scores[i - 1, j]) for i in words for j in words if i not in (j, root)]
    graph = nx.DiGraph()
    graph.add_weighted_edges_from([(0, root, scores[root - 1, 0]), *arcs])
    return nx.maximum_spanning_arborescence(graph).size("weight")


def is_tree_with_one_root(heads):
    return (
        nx.is_arborescence(nx.DiGraph([(head, word) for word, head in enumerate(heads, 1)])) and (heads == 0).sum() == 1
    )


@settings(max_examples=80)
@given(st.integers(1, 8), st.integers(0, 1000), st.booleans())
def test_tree_score_matches_networkx(word_count, seed, ties):
    scores = np.random.default_rng(seed).uniform(1, 4, (word_count, word_count + 1)).round(0 if ties else 6)
    heads = find_best_tree(scores)
    assert is_tree_with_one_root(heads)
    assert scores[np.arange(word_count), heads].sum() == pytest.approx(
        max(compute_best_total(scores, r + 1) for r in range(word_count))
    )


def test_long_sentence_with_many_cycles_yields_a_tree():
    distances = abs(np.arange(1, 501)[:, None] - np.arange(501))
    assert is_tree_with_one_root(find_best_tree(np.random.default_rng(0).normal(size=(500, 501)) - distances))
