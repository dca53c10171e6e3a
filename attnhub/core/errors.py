"""The exceptions attnhub raises."""


class AttnHubError(Exception):
    """Base of every error that attnhub raises on purpose."""


class InvalidInput(AttnHubError, ValueError):
    """An argument is wrong. The message names it, what came and what was expected. Nothing was written."""


class Unsupported(AttnHubError, NotImplementedError):
    """The call is valid but no permitted backend runs it. The message lists each one's reason and a remedy."""


def invalid(argument: str, got: object, expected: str) -> InvalidInput:
    """Build the one form that messages about bad input take."""
    return InvalidInput(f"{argument}: got {got}, expected {expected}")
