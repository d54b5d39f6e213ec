"""The subcommand that prepares a corpus."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from ..data.corpus.config import CorpusConfig
from ..data.text.config import RenderConfig
from ..util.errors import require
from .command import Command

log = logging.getLogger("inkmae")


@dataclass
class Prepare(Command):
    """Convert text files to memory-mapped shards ahead of pretraining."""

    config_sections = ("corpus", "render")

    data: list[str] = field(default_factory=list)
    """Files, directories, globs or hf:NAME."""
    output: str | None = None
    """A directory for one corpus, to be passed as --data later. Default: the cache, where pretraining finds it."""
    workers: int | None = None
    """The number of processes. Default: one for each core."""
    corpus: CorpusConfig = field(default_factory=CorpusConfig)
    render: RenderConfig = field(default_factory=RenderConfig)

    def run(self) -> None:
        self.require_flags("data")
        has_one_corpus = len(self.data) == 1
        require(has_one_corpus or not self.output, "--output takes one corpus. Pass one --data path, or a quoted glob.")
        from ..data.corpus.prepare import open_corpus
        from ..data.text.renderer import Renderer

        for path in self.data:
            output = Path(self.output).expanduser() if self.output else None
            log.info("%s", open_corpus(path, self.corpus, Renderer(self.render), output, self.workers).format_summary())
