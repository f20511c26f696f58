"""Files that people in this field have at hand, but that cannot be replayed. Each is refused by its name."""

import re

from kvroute_harness.traces.tables import TABLE_FORMATS
from kvroute_protocols.errors import UserError

_HEAD_CHARS = 2**16
_RECORD_IT = "holds text and no token counts. Send it to a router that has --record, and use the recording. "
_TAR, _ZIP = r"(?s)\A.{200,256}\x00ustar", r"\APK\x03\x04"
# What the start of such a file matches, and what it is. The first that fits wins.
_FOREIGN = {
    r"\Aversion https://git-lfs": "is a Git LFS pointer, and not the data. Run `git lfs pull`. ",
    r"\APAR1": "is a Parquet file. Export it first. ",
    _ZIP: "is a zip archive or a workbook. Unpack or export it first. ",
    _TAR: "is a tar archive. Unpack it first. ",
    r'"input_length"\s*:': "",
    r'"conversations"\s*:\s*\[': f"is in ShareGPT's format, which {_RECORD_IT}",
    r'"(hash_id_scope|system_tokens)"\s*:': "is one conversation in the format of WEKA's kv-cache-tester. ",
    r'"custom_id"\s*:': f"is in OpenAI's batch format, which {_RECORD_IT}",
    r'"(text_input|texts?|turns|payloads?)"\s*:': f"is in one of AIPerf's text formats, which {_RECORD_IT}",
    r'"(messages|prompt|conversation)"\s*:': f"is a set of prompts or chats, which {_RECORD_IT}",
    r"\A[^{\[\n]*[,;\t]": "is a table with none of the known headers. ",
}


def is_archive(head: str) -> bool:
    return any(re.match(mark, head) for mark in (_TAR, _ZIP))


def refuse_if_foreign(path: str, head: str) -> None:
    """Raise an error that names the file's format, if `head` shows one that cannot be replayed."""
    problem = next((text for mark, text in _FOREIGN.items() if re.search(mark, head[:_HEAD_CHARS])), "")
    if problem:
        tables = "; ".join(f"{table.name}'s ({', '.join(table.columns)})" for table in TABLE_FORMATS)
        raise UserError(
            f"{path} {problem}A trace has a JSON object with `timestamp`, `input_length` and `output_length` "
            f"on each line, or is a request trace of Dynamo's, or one of these CSV tables: {tables}."
        )
