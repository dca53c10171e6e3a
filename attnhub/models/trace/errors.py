"""The ways in which a trace fails."""


class Untraceable(Exception):
    """The model's calls do not tell its layers. The message says why."""


class Inline(Untraceable):
    """The model has attention code of its own, which is often because its attention is not the usual one."""
