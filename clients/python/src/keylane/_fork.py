"""Keeps the child of a fork from closing its parent's connections."""

_inherited: list[object] = []


def leak(inherited: object) -> None:
    """Keeps an object that came from the parent alive for the life of the child.

    Collecting it would cancel gRPC calls, on sockets that the parent still uses.
    """
    _inherited.append(inherited)
