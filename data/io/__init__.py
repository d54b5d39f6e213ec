"""Reading and writing of files and tables: CSV, TSV, JSON Lines, Parquet and plain text."""

from .columns import infer_label_column, infer_text_columns
from .table import Table, write_table

__all__ = ["Table", "infer_label_column", "infer_text_columns", "write_table"]
