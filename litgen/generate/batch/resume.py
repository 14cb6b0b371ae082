"""Decide whether a started output belongs to the job that a command describes."""

import warnings
from dataclasses import replace

from litgen.errors import LitgenError
from litgen.generate.batch import format_1
from litgen.generate.batch.output import OutputFile
from litgen.generate.batch.record import JobRecord, RecordFile
from litgen.generate.batch.rows import InputFile
from litgen.generate.batch.spec import JobSpec


def resume(
    spec: JobSpec, rows: InputFile, *, output: OutputFile, record_file: RecordFile
) -> tuple[JobRecord, InputFile]:
    """Check a started job against the present one. Return its record in today's format, and the input as it read it."""
    record = record_file.read()
    is_format_1 = record.format == 1
    if record.keeps_inner_boms or (is_format_1 and record.identity.get("input") != rows.digest):
        rows = replace(rows, keeps_inner_boms=True)

    identity = spec.identity(rows)
    comparable = identity
    if is_format_1:
        comparable = format_1.identity_in_format_1(identity, record, spec)
    differences = record.differences(comparable)

    max_seq_length = record.max_seq_length
    if is_format_1 and max_seq_length is None and not differences:
        max_seq_length = format_1.infer_max_seq_length(output.done_rows(rows), spec.source)
    requested_length = spec.llm_options.context.max_seq_length or 0
    if max_seq_length is not None and requested_length > max_seq_length:
        differences.append("max_seq_length")
    if differences:
        raise LitgenError(
            f"{output.path} belongs to a job with a different {', '.join(differences)} (see {record_file.path.name}). "
            "Run that job's command, or choose another output."
        )

    if is_format_1 and sum(1 for _ in output.done_rows(rows)) < rows.num_rows:
        reasons = format_1.reasons_to_differ(identity, comparable, spec.source)
        if max_seq_length is None and format_1.uses_yarn(spec.source):
            reasons.append("YaRN's longer context")
        if format_1.rounds_to_int4(spec):
            reasons.append("a more accurate rounding to int4")
        if spec.is_chat or rows.has_messages():
            reasons.append("transformers' rules for conversations")
        elif format_1.is_tokenized_differently(output.done_rows(rows), spec.tokenizer):
            reasons.append("transformers' token ids")
        if reasons:
            warnings.warn(
                "An earlier litgen began this job. The remaining rows may be answered differently, "
                f"because this one follows {', '.join(reasons)}.",
                stacklevel=2,
            )
    return JobRecord(identity, max_seq_length, rows.keeps_inner_boms), rows
