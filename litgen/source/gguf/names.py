"""Find a model's GGUF files by their names: the parts of a split set, and one variant among several."""

import posixpath
import re
from collections.abc import Iterable

from litgen.errors import LitgenError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
# Repositories keep these beside a model: vision projectors, importance matrices and draft heads.
_COMPANION = re.compile(r"mmproj|imatrix|^(mtp|dflash|eagle3|dspark)-|^\.", re.IGNORECASE)
_QUANTISATION = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)(?![a-z\d])", re.I)


def is_gguf_name(file: str) -> bool:
    return file.lower().endswith(".gguf")


def parts_of(file: str) -> list[str]:
    """List all the files of the split set that `file` belongs to, or else the file alone."""
    match = _PART.search(file)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        return [file]
    stem = file[: match.start()]
    return [f"{stem}-{number:05}-of-{match[2]}{match[3]}" for number in range(1, int(match[2]) + 1)]


def _stem(file: str) -> str:
    return _PART.sub(r"\3", file)[: -len(".gguf")]


def list_models(files: Iterable[str]) -> list[str]:
    """Return one file of each GGUF model among these. One that is there both whole and split is taken whole."""
    by_stem = {}
    for file in sorted(files):  # a part's name sorts before the whole's
        if is_gguf_name(file) and not _COMPANION.search(posixpath.basename(file)):
            by_stem[_stem(file)] = file
    return list(by_stem.values())


def _label(file: str) -> str:
    """Return the name of a file's variant, such as Q4_K_M."""
    stem = posixpath.basename(_stem(file))
    return [stem, *_QUANTISATION.findall(stem)][-1]


def _how_to_choose(models: list[str], where: str) -> str:
    labels = [_label(file) for file in models]
    if len({label.lower() for label in labels}) < len(labels):
        files = [parts_of(file)[0] for file in models]
        return f"Name one of its files, as in {where}/{files[0]}. It has {', '.join(files)}."
    example = next((label for label in labels if label.upper() == "Q4_K_M"), labels[0])
    return f"Name one, as in {where}:{example}. It has {', '.join(labels)}."


def choose_model(models: list[str], variant: str | None, where: str) -> str:
    """Return the one of `models` that `variant` names. With no variant, there has to be only one."""
    where = where.rstrip("/")
    if not models:
        raise LitgenError(f"{where} has no GGUF files, so leave out :{variant}.")
    matches = models
    if variant is not None:
        in_name = re.compile(rf"(^|[-./_]){re.escape(variant)}($|[-./])", re.IGNORECASE)
        matches = [file for file in models if _label(file).lower() == variant.lower()]
        matches = matches or [file for file in models if in_name.search(parts_of(file)[0])]
    if not matches:
        raise LitgenError(f"{where} has no variant {variant}. {_how_to_choose(models, where)}")
    if len(matches) > 1:
        raise LitgenError(f"{where} holds several GGUF models. {_how_to_choose(matches, where)}")
    return matches[0]
