"""How a contract check fails."""

from typing import Any


def require(holds: Any, rule: str) -> None:
    if not holds:
        raise AssertionError(f"broken contract: {rule}")
