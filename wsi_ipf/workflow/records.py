"""Typed views of a manifest's settings and details."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A field that a released version did not write needs a default, which says what that version did."""

    model_config = ConfigDict(frozen=True, extra="ignore")
