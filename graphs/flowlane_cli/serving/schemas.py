"""The bodies of requests and answers, which OpenAPI shows."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class NewStream(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str = Field(max_length=4096, description="A URL or file that the operator allowed.")
    name: str | None = Field(None, min_length=1, max_length=200)
    params: dict[str, Any] = {}
    realtime: bool = False
    loop: bool = False
    live: bool | None = None
    max_latency: float | str | None = None
    user: str | None = None
    password: str | None = None


class Named(BaseModel):
    name: str


class Status(BaseModel):
    status: str


class Problem(BaseModel):
    detail: str


class ResultLine(BaseModel):
    """A line of results.jsonl."""

    stream: str
    frame: int
    time: float | None
    width: int | None
    height: int | None
    outputs: dict[str, Any]


def body_of(kinds: dict[str, Any]) -> dict[str, Any]:
    """Return the OpenAPI body of a route that reads its body itself, to do so within limits."""
    content = {kind: {"schema": schema} for kind, schema in kinds.items()}
    return {"requestBody": {"required": True, "content": content}}


def problems(**reasons: str) -> dict[int | str, dict[str, Any]]:
    return {int(code[1:]): {"model": Problem, "description": why} for code, why in reasons.items()}


_FILE = {"type": "string", "format": "binary"}
IMAGE = body_of(
    {"image/*": _FILE, "multipart/form-data": {"type": "object", "properties": {"file": _FILE}}}
)
