"""The order of samples, the mixture of sources, and the assignment of micro-batches."""

from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inkmae.data.corpus.config import CorpusConfig
from inkmae.data.corpus.prepare import open_corpus
from inkmae.data.sampler import MixtureSampler, SampleIndices, assign_micro_batches, compute_mixture_rates
from inkmae.data.text.renderer import Renderer
from inkmae.util.seeds import hash_seeds, permute_indices


class LengthDataset(list):
    def count_patches(self, indices, seeds):
        return np.array(self)[indices]


def build_sampler(sources, weights=(), temperature=1.0) -> MixtureSampler:
    rates = compute_mixture_rates(list(map(len, sources)), list(map(sum, sources)), weights, temperature)
    return MixtureSampler(list(map(LengthDataset, sources)), rates, 0)


def take_steps(sampler: MixtureSampler, step_count, budget=100, cursor=None):
    return list(islice(sampler.iter_steps(cursor or [0] * len(sampler.sources), budget), step_count))


def concatenate_steps(steps) -> SampleIndices:
    return SampleIndices(*map(np.concatenate, zip(*(samples for samples, _ in steps), strict=True)))


@given(st.integers(1, 3000), st.integers(0, 100))
def test_shuffling_is_a_permutation(size, seed):
    assert sorted(permute_indices(np.arange(size), size, hash_seeds(seed))) == list(range(size))


def test_consecutive_samples_are_uniform_over_a_huge_corpus():
    decile_counts = np.bincount(permute_indices(np.arange(10_000), 10**11, hash_seeds(0)) // 10**10)
    assert abs(decile_counts - 1000).max() < 120


def test_each_sample_occurs_once_an_epoch_with_a_new_seed_and_steps_are_full():
    steps = take_steps(build_sampler([[3, 40, 7, 22, 9] * 6, [5, 60] * 5]), 30)
    source_indices, indices, seeds, lengths = concatenate_steps(steps)
    global_indices = source_indices * 30 + indices
    assert sorted(global_indices[:40]) == sorted(global_indices[40:80]) == list(range(40))
    assert list(global_indices[:40]) != list(global_indices[40:80]) and len(set(seeds)) == len(seeds) == len(lengths)
    for (current, _), (following, _) in pairwise(steps):
        assert current.lengths.sum() <= 100 < current.lengths.sum() + following.lengths[0]


def test_a_cursor_resumes_without_replay():
    sampler = build_sampler([[3, 40, 7] * 50, [5, 60] * 9], weights=[1, 2])
    steps = take_steps(sampler, 700)
    resumed = take_steps(sampler, 100, cursor=steps[599][1])
    np.testing.assert_equal(concatenate_steps(resumed), concatenate_steps(steps[600:]))
    assert take_steps(build_sampler([[3, 4]]), 1, cursor=[10**15])[0][1][0] > 10**15


@pytest.mark.parametrize(
    ("weights", "temperature", "expected"), [((), 1, 0.9), ((), 2, 0.75), ([1, 3], 1, 0.25), ([1, 0], 1, 1)]
)
def test_weights_and_temperature_set_the_fraction_of_patches(weights, temperature, expected):
    sampler = build_sampler([[30] * 30, [2] * 50], weights, temperature)
    source_indices, _, _, lengths = concatenate_steps(take_steps(sampler, 200))
    assert lengths[source_indices == 0].sum() / lengths.sum() == pytest.approx(expected, abs=0.01)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.integers(1, 5), st.integers(50, 300))
def test_ranks_get_equally_many_micro_batches_that_cover_the_step_within_the_limit(lengths, world_size, limit):
    lengths = np.array(lengths)
    assignment = assign_micro_batches(lengths, world_size, limit, 64)
    batches = [batch for rank_batches in assignment for batch in rank_batches]
    assert len(assignment) == world_size and len(set(map(len, assignment))) == 1
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(lengths[batch].sum() <= limit for batch in batches)


def test_book_paragraphs_are_balanced_within_five_percent(shared):
    book = shared / "pretrain" / "en" / "h-g-wells_the-war-of-the-worlds.txt"
    dataset = open_corpus(str(book), CorpusConfig(max_patches=512), Renderer()).train
    for samples, _ in take_steps(MixtureSampler([dataset], [1.0], 0), 30, budget=16384):
        costs = samples.lengths * (24 * 768 + 4 * samples.lengths)
        totals = [
            sum(costs[batch].sum() for batch in batches)
            for batches in assign_micro_batches(samples.lengths, 4, 2048, 768)
        ]
        assert max(totals) < 1.05 * np.mean(totals)
