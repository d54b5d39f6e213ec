"""Readers of labeled data: tables, directories, Datasets, CoNLL and SQuAD."""
