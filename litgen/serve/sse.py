"""Server-sent events."""

import json

from litgen.validation import JsonObject

MEDIA_TYPE = "text/event-stream"
DONE = "data: [DONE]\n\n"


def event(body: JsonObject) -> str:
    """Format one event. Its JSON is all ASCII, so no generated text can break the line."""
    return f"data: {json.dumps(body)}\n\n"
