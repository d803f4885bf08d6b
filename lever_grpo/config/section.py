"""The base class of the config's sections."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A group of settings that is frozen, and strict about its keys and values."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_bools_for_other_types(cls, values: Any) -> Any:
        """Refuse true and false in a field that is not a bool: pydantic takes them as numbers."""
        for key, value in values.items() if isinstance(values, dict) else ():
            field = cls.model_fields.get(key)
            if isinstance(value, bool) and field and field.annotation not in (bool, bool | None):
                raise ValueError(f"{key} can't be {str(value).lower()}")
        return values


def with_line_breaks(text: str) -> str:
    r"""Turn each typed `\n` into a line break, unless it may be LaTeX such as `\neq`."""
    return re.sub(r"(?<!\\)\\n(?![a-z])", "\n", text)
