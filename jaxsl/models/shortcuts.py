"""Keeping a built-in class's shortcuts from a subclass that has another measure."""


def drop_stale_shortcuts(
    kind: type, base: type, defining: tuple[str, ...], shortcuts: tuple[str, ...]
) -> None:
    """If `kind` redefines the measure, give it the general form of each shortcut that it inherits.

    A biased subclass of `Binary` would otherwise keep the mean and the symmetry of the fair one.
    What the user's own classes define is left alone.
    """
    if vars(kind).keys().isdisjoint(defining):
        return
    for name in shortcuts:
        owner = next(parent for parent in kind.__mro__ if name in vars(parent))
        if owner not in (kind, base) and owner.__module__.startswith("jaxsl."):
            setattr(kind, name, vars(base)[name])
