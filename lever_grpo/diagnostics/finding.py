"""What a check reports."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["stop", "warn"]
    evidence: str  # in numbers
    cause: str
    action: str
    topic: str = ""  # a code is reported once for each topic and severity
    when: str = ""

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.cause} {self.action}"

    @property
    def key(self) -> tuple[str, str, str]:
        return self.code, self.severity, self.topic

    def __str__(self) -> str:
        return f"{self.severity.upper()} {self.code}: {self.evidence}\n{self.cause}\n{self.action}"


Findings = Iterator[Finding]

# For faults that no setting causes.
REPORT_IT = (
    "If you changed the policy or the model's code, look there. "
    "Otherwise try execution.attention=sdpa for a language model, and report it as a bug."
)
