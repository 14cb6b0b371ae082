"""JSON as it goes out. It is all ASCII, so no text can break a line of an event stream."""

import json
from typing import Any

from fastapi.responses import Response


def as_json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def as_event(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"
