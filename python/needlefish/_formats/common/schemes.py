"""Schemes, put together from a config's settings and taken apart for a writer's."""


def scheme_name(element: int | str, group_size: int, zero_points: bool = False) -> str:
    group = f"-g{group_size}" if group_size else ""
    return f"w{element}a16{group}{'-zp' if zero_points else ''}"


# The ends of schemes that files hold as dense codes, with a note.
SUFFIXES = ("2of4", "a2of4", "relu2", "2of4-relu2", "a2of4-relu2")


def split_suffix(scheme: str) -> tuple[str, str]:
    """The dense scheme of the same codes, and the rest, which may be empty."""
    dense = scheme.removesuffix("-relu2").removesuffix("-a2of4").removesuffix("-2of4")
    return dense, scheme.removeprefix(dense)
