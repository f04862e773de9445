"""The exception for invalid input, as opposed to a bug."""


class InputError(ValueError):
    """A problem that the user can fix. Its message is one line and names the cause."""
