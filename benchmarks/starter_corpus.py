"""Write the files that `--config starter` trains on: evenly spaced lines of openly licensed text.

The teacher encodes every line once, which takes half as long as training on it. So only a subset is written, and a
run sees it about five times. starter/README.md credits the sources.
"""

from pathlib import Path

from support.common import build_argument_parser, read_lines

EXCLUDED_SOURCES = {"openstax", "bertrand-russell_the-problems-of-philosophy"}
"""The first has since moved to a non-commercial license, and the second is still in copyright outside the US."""
NTREX_LANGUAGES = "amh", "ben", "heb"


def subsample_lines(file: Path, megabytes: float) -> list[str]:
    """Return evenly spaced lines of `file` that total about `megabytes`."""
    fraction = min(1.0, megabytes * 1e6 / file.stat().st_size)
    lines = read_lines(file)
    return [line for index, line in enumerate(lines) if int((index + 1) * fraction) > int(index * fraction)]


def list_text_files(directory: Path) -> list[Path]:
    """Return the .txt files of `directory`, without licenses and excluded sources."""
    files = sorted(directory.glob("*.txt"))
    return [file for file in files if not file.name.startswith("LICENSE") and file.stem not in EXCLUDED_SOURCES]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/starter-corpus"))
    parser.add_argument("--scale", type=float, default=1.35, help="multiplies the corpus size; 1 is about 29 MB")
    arguments = parser.parse_args()
    pretrain = arguments.data / "pretrain"
    other_language_files = list_text_files(pretrain / "multilingual-large")
    other_language_files += [pretrain / "multilingual" / "ntrex" / f"{language}.txt" for language in NTREX_LANGUAGES]
    megabytes = {
        "english": {file: 4.0 if file.stem == "wikipedia" else 1.0 for file in list_text_files(pretrain / "en-modern")},
        "books": dict.fromkeys(list_text_files(pretrain / "en"), 0.12),
        "other-languages": dict.fromkeys(other_language_files, 0.55),
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, files in megabytes.items():
        lines = [line for file, size in files.items() for line in subsample_lines(file, size * arguments.scale)]
        (arguments.output / f"{name}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
        print(f"{name}.txt: {len(lines):,} lines from {len(files)} files")


if __name__ == "__main__":
    main()
