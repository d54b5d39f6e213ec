"""The scikit-learn baselines of the scoreboard.

Each baseline is fitted on training examples with estimator settings, and returns a function from inputs to labels.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVR, LinearSVC

from inkmae.data.labeled.examples import Example

PredictFunction = Callable[[Sequence[Any]], list[Any]]


def fit_classifier(train: Sequence[Example], **settings: Any) -> PredictFunction:
    """Fit a linear SVM on TF-IDF of lowercased character 2- to 5-grams, words and word bigrams."""
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+")
    model = make_pipeline(make_union(characters, words), LinearSVC(random_state=0, **settings))
    model.fit([example.input for example in train], [example.target for example in train])
    return lambda texts: model.predict(texts).tolist()


def fit_pair_model(train: Sequence[Example], C: float, **settings: Any) -> PredictFunction:
    """Fit a logistic regression, or an SVR for numeric targets, on the TF-IDF cosines and overlaps of two texts."""
    texts = [text for example in train for text in example.input]
    vectorizers = [
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True).fit(texts),
        TfidfVectorizer(token_pattern=r"\w+", sublinear_tf=True).fit(texts),
        CountVectorizer(token_pattern=r"\w+", ngram_range=(2, 2), binary=True).fit(texts),
    ]

    def compute_features(pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        columns = [np.log1p([len(pair[side]) for pair in pairs]) for side in (0, 1)]
        for vectorizer in vectorizers:
            first, second = (normalize(vectorizer.transform(side)) for side in zip(*pairs, strict=True))
            products = [
                first.multiply(second),
                first.power(2).multiply(second > 0),
                second.power(2).multiply(first > 0),
            ]
            columns += [np.ravel(product.sum(1)) for product in products]
        return np.stack(columns, 1)

    is_classification = isinstance(train[0].target, str)
    estimator = LogisticRegression(alpha=1 / C, **settings) if is_classification else SVR(C=C, **settings)
    model = make_pipeline(StandardScaler(), estimator)
    model.fit(compute_features([example.input for example in train]), [example.target for example in train])
    return lambda pairs: model.predict(compute_features(pairs)).tolist()


def fit_sparse_svm(rows: Sequence[list[str]], labels: Sequence[str], **settings: Any) -> Pipeline:
    """Fit a linear SVM on rows of named binary features."""
    svm = LinearSVC(dual=True, tol=0.05, random_state=0, **settings)
    return make_pipeline(CountVectorizer(analyzer=list), svm).fit(rows, labels)


def extract_word_features(sentence: Sequence[str]) -> list[list[str]]:
    """Return the named features of each word: its form, shape and affixes, and those of its neighbors."""
    words = ["", "", *(word.lower() for word in sentence), "", ""]
    shapes = ["", "", *map(get_word_shape, sentence), "", ""]
    return [
        [
            *(f"word{offset}={words[index + offset]}" for offset in range(-2, 3)),
            *(f"shape{offset}={shapes[index + offset]}" for offset in range(-1, 2)),
            *(f"ending{offset}={words[index + offset][-size:]}" for offset in (-1, 1) for size in (2, 3)),
            *(f"pair{offset}={words[index + offset]} {words[index]}" for offset in (-1, 1)),
            *(f"prefix{size}={words[index][:size]}" for size in range(1, 5)),
            *(f"suffix{size}={words[index][-size:]}" for size in range(1, 6)),
        ]
        for index in range(2, len(words) - 2)
    ]


def get_word_shape(word: str) -> str:
    """Return the character classes of `word` with repeats collapsed, such as "Aa0" for "Win95"."""
    classes = "".join("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word)
    return re.sub(r"(.)\1+", r"\1", classes)


def fit_tagger(train: Sequence[Example], **settings: Any) -> PredictFunction:
    """Fit a linear SVM on the features of each word."""
    rows = [row for example in train for row in extract_word_features(example.input)]
    model = fit_sparse_svm(rows, [tag for example in train for tag in example.target], **settings)

    def predict(sentences: Sequence[list[str]]) -> list[list[str]]:
        tags = iter(model.predict([row for sentence in sentences for row in extract_word_features(sentence)]).tolist())
        return [list(islice(tags, len(sentence))) for sentence in sentences]

    return predict


class ParserState:
    """The state of an arc-hybrid transition parser on one sentence. Word 0 is the root, and word -1 means none."""

    def __init__(self, words: Sequence[str], tags: Sequence[str]) -> None:
        self.words = ["ROOT", *(word.lower() for word in words), ""]
        self.tags = ["ROOT", *tags, ""]
        self.stack = [0]
        self.buffer = list(range(1, len(words) + 1))
        self.heads = [0] * (len(words) + 1)
        self.children: list[list[int]] = [[] for _ in self.words]

    def list_valid_moves(self) -> list[str]:
        """Return the transitions that are allowed now. There are none once the parse is complete."""
        allowed = {"shift": self.buffer, "left": self.buffer and self.stack[1:], "right": self.stack[1:]}
        return [move for move, possible in allowed.items() if possible]

    def get_oracle_move(self, heads: Sequence[int]) -> str:
        """Return the transition that leads to the reference `heads`."""
        top = self.stack[-1]
        if top and self.buffer and heads[top] == self.buffer[0]:
            return "left"
        has_pending_child = any(heads[word] == top for word in self.buffer)
        return (
            "right"
            if top and (not self.buffer or (heads[top] == self.stack[-2] and not has_pending_child))
            else "shift"
        )

    def apply_move(self, move: str) -> None:
        """Shift a word onto the stack, or pop the top word and attach it to its head."""
        if move == "shift":
            self.stack.append(self.buffer.pop(0))
            return
        word = self.stack.pop()
        self.heads[word] = self.buffer[0] if move == "left" else self.stack[-1]
        self.children[self.heads[word]].append(word)

    def extract_move_features(self) -> list[str]:
        """Return the named features from which the next transition is predicted."""
        s2, s1, s0 = [-1, -1, *self.stack][-3:]
        b0, b1, b2 = [*self.buffer[:3], -1, -1, -1][:3]
        edges = [select(self.children[word], default=-1) for word in (s0, s1, b0) for select in (min, max)]
        groups = [(s0, b0), (s1, s0), (b0, b1), (s1, s0, b0), (s0, b0, b1), (b0, b1, b2), (s2, s1, s0)]
        groups += [(s0, b0, edge) for edge in edges] + [(s1, s0, edge) for edge in edges]
        distance = f"distance={self.tags[s0]} {self.tags[b0]} {min(b0 - s0, 5)}"
        return [distance, *self.extract_group_features([(word,) for word in (s1, s0, b0, b1, *edges)] + groups)]

    def extract_arc_features(self, word: int, head: int) -> list[str]:
        """Return the named features from which the relation of `word` to `head` is predicted."""
        first_child = min(self.children[word], default=-1)
        direction = f"direction={self.tags[word]} {self.tags[head]} {np.clip(head - word, -3, 3)}"
        groups = [(word,), (head,), (word, head), (word, head, first_child), (word - 1, word, word + 1), (first_child,)]
        return [direction, *self.extract_group_features(groups)]

    def extract_group_features(self, groups: Sequence[tuple[int, ...]]) -> list[str]:
        """Return the tags of each group of words; for groups of up to two, also with each word's form and suffix."""
        features = []
        for group_index, group in enumerate(groups):
            tags = " ".join(self.tags[word] for word in group)
            features.append(f"{group_index} {tags}")
            for position, word in enumerate(group if len(group) < 3 else ()):
                features += [
                    f"{group_index} {tags} {position}={self.words[word]}",
                    f"{group_index} {tags} {position}~{self.words[word][-3:]}",
                ]
        return features


def fit_parser(train: Sequence[Example], tagged: Sequence[Example], **settings: Any) -> PredictFunction:
    """Fit a greedy transition parser of linear SVMs, and a tagger on `tagged` that supplies its parts of speech."""
    predict_tags = fit_tagger(tagged, C=0.1)
    move_rows, moves, arc_rows = [], [], []
    for example, (_, tags, *_) in zip(train, tagged, strict=True):
        state = ParserState(example.input, tags)
        heads = [0, *(head for head, _ in example.target)]
        while state.list_valid_moves():
            move_rows.append(state.extract_move_features())
            moves.append(state.get_oracle_move(heads))
            state.apply_move(moves[-1])
        arc_rows += [state.extract_arc_features(word, heads[word]) for word in range(1, len(heads))]
    move_classifier = fit_sparse_svm(move_rows, moves, **settings)
    relation_classifier = fit_sparse_svm(
        arc_rows, [name for example in train for _, name in example.target], **settings
    )

    def predict(sentences: Sequence[list[str]]) -> list[list[tuple[int, str]]]:
        states = list(map(ParserState, sentences, predict_tags(sentences)))
        while active := [state for state in states if state.list_valid_moves()]:
            margins = move_classifier.decision_function([state.extract_move_features() for state in active])
            for state, row in zip(active, margins, strict=True):
                move_scores = dict(zip(move_classifier.classes_, row, strict=True))
                state.apply_move(max(state.list_valid_moves(), key=move_scores.__getitem__))
        rows = ([state.extract_arc_features(*arc) for arc in enumerate(state.heads[1:], 1)] for state in states)
        names = iter(relation_classifier.predict(list(chain(*rows))).tolist())
        return [[(head, next(names)) for head in state.heads[1:]] for state in states]

    return predict
