"""Save a model as it is loaded: from memory, or streamed from a checkpoint a layer at a time."""

import json
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace

from litgen.checkpoints import tensorized
from litgen.checkpoints.bucket_destination import S3Destination
from litgen.checkpoints.destination import Destination
from litgen.checkpoints.local_destination import open_folder
from litgen.checkpoints.output_key import OutputKey
from litgen.checkpoints.writing import Entry, Writer
from litgen.errors import LitgenError
from litgen.loader.resolve import ResolvedModel, build_model
from litgen.loader.save import entries_from_checkpoint, entries_in_memory
from litgen.model import Config
from litgen.model.decoder import Decoder
from litgen.model.tensor_parallel import TPGroup
from litgen.model.weights import HEAD
from litgen.ops.memory import no_grad_no_autocast
from litgen.options import LLMOptions, SaveOptions
from litgen.source import Source
from litgen.source.remote import is_url
from litgen.text.defaults import end_ids, generation_settings
from litgen.text.tokenizer import Tokenizer
from litgen.text.tokenizer_saving import save_tokenizer


def _open_destination(output: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object]) -> Destination:
    if is_url(output):
        return S3Destination(str(output), overwrite, inputs)
    return open_folder(output, overwrite, inputs)


def _write_text(destination: Destination, tokenizer: Tokenizer, source: Source) -> list[str]:
    """Write the tokenizer and the generation config, and return the names of their files."""
    folder = destination.staging_dir
    before = set(folder.rglob("*"))
    save_tokenizer(tokenizer, folder)
    settings = generation_settings(source) | {"eos_token_id": sorted(end_ids(source, tokenizer.eos_id))}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path not in before)
    for path in paths:
        destination.finished(path)
    return [str(path.relative_to(folder)) for path in paths]


def _write(
    ranks: Iterable[Iterable[Entry]],
    config: Config,
    tokenizer: Tokenizer,
    source: Source,
    *,
    output: str | os.PathLike[str],
    options: SaveOptions,
) -> None:
    if options.output_key_file is not None:
        tensorized.check_encryption()
    elif options.container == "tensorizer":
        tensorized.library()
    inputs = [*source.input_locations(), tokenizer.source.location, options.output_key_file]
    try:
        with closing(_open_destination(output, options.overwrite, inputs)) as destination, no_grad_no_autocast():
            key = None if options.output_key_file is None else OutputKey(options.output_key_file)
            writer = Writer(
                destination.staging_dir, destination.finished, options.part_bytes, key.secret if key else None
            )
            for entries in ranks:
                writer.write_rank(entries)
            text_files = _write_text(destination, tokenizer, source)
            saved = replace(config, name="", tie_embeddings=config.tie_embeddings and not writer.has(HEAD))
            manifest = writer.manifest(asdict(saved), text_files=text_files)
            if key is None:
                destination.publish(manifest)
            else:
                key.publish(destination, manifest)
    except OSError as error:
        raise LitgenError(f"Nothing was saved to {output}: {error}") from None


def save_model(
    model: Decoder, source: Source | None, tokenizer: Tokenizer, output: str | os.PathLike[str], options: SaveOptions
) -> None:
    """Save a model from memory. `source` is what it was loaded from, if that is known."""
    entries = entries_in_memory(model.require_native("saving"))
    _write([entries], model.config, tokenizer, source or tokenizer.source, output=output, options=options)


def save_checkpoint(
    source: Source, tokenizer: Tokenizer, options: LLMOptions, output: str | os.PathLike[str], save_options: SaveOptions
) -> None:
    """Save a checkpoint as it would be loaded. It needs no GPU, and holds one layer and one file at a time."""
    resolved = ResolvedModel(build_model(source).require_native("saving"), source, options)
    tp_size = options.parallel.tensor_parallel
    ranks = (entries_from_checkpoint(resolved, TPGroup(rank, tp_size)) for rank in range(tp_size))
    _write(ranks, resolved.model.config, tokenizer, source, output=output, options=save_options)
