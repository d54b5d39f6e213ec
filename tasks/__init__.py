"""Fine-tuning tasks. Each module defines one task's reader, head, loss and metrics."""

from ..util.registry import find_subclass
from .classify import Classify
from .multilabel import MultiLabel
from .parse import Parse
from .qa import QuestionAnswering
from .regress import Regress
from .tag import Tag
from .task import Task
from .transcribe import Transcribe
from .transcribe_lines import TranscribeLines

__all__ = [
    "Classify",
    "MultiLabel",
    "Parse",
    "QuestionAnswering",
    "Regress",
    "Tag",
    "Task",
    "Transcribe",
    "TranscribeLines",
    "find_task",
]


def find_task(name: str) -> type[Task]:
    """Return the built-in or user-defined task class with this `name`."""
    return find_subclass(Task, name, "task")
