"""JSON on the wire. What goes out is all ASCII, so no text can break a line of an event stream."""

import json
from typing import Any

from fastapi.responses import Response


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Clients send null for a field that is unset."""
    return {name: value for name, value in fields.items() if value is not None}


def as_json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def as_event(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"
