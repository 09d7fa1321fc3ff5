"""What the child of a fork does with its parent's connections."""

_inherited: list[object] = []


def keep(inherited: object) -> None:
    """Keeps it from being collected, which would cancel calls on sockets that the parent uses."""
    _inherited.append(inherited)
