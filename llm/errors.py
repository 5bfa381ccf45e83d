"""The one kind of error that users are shown without a traceback."""


class UserError(Exception):
    """A mistake in a flag, a file or a request. The message names the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
