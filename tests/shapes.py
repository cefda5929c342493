"""A checker for jaxtyping's import hook. It checks shapes and dtypes, and no other annotation.

The others are mypy's, and checking them here would hide the package's own errors for bad input.
Most checks are made while a function is traced, so they cost next to nothing.
"""

import functools
import inspect

import jaxtyping


def check(function):
    signature = inspect.signature(function)
    shaped = {
        name: hint
        for name, hint in function.__annotations__.items()
        if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)
    }
    if not shaped:
        return function

    def require(name, value):
        if name in shaped and not isinstance(value, shaped[name]):
            raise TypeError(f"{name} is not a {shaped[name].__name__}")

    @functools.wraps(function)
    def checked(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            require(name, value)
        require("return", value := function(*args, **kwargs))
        return value

    return checked
