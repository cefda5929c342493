"""Everything that is wrong with a table, in one message."""

import shlex
from typing import NamedTuple

# Problems that are spelled out. The flags settle all of them.
_SHOWN = 12
# What a flag does to the analysis, if it does more than say how the file is written.
_EFFECTS = {
    "--drop": "--drop leaves a column out of the analysis.",
    "--missing drop": "--missing drop leaves out every row that has a missing cell.",
    "--missing mean": "--missing mean fills each missing cell in with its column's mean.",
}


class Problem(NamedTuple):
    """A sentence, and the flag that settles it. A switch has no value."""

    words: str
    flag: str
    value: str | None = None

    @property
    def typed(self) -> str:
        if self.value is None:
            return f"--{self.flag}"
        return f"--{self.flag}{'=' if self.value.startswith('-') else ' '}{shlex.quote(self.value)}"


def refuse(problems: list[Problem], with_flags: bool = True) -> None:
    """Raise ValueError if there are any."""
    if not problems:
        return
    lines = [problem.words for problem in problems[:_SHOWN]]
    lines += [f"and {len(problems) - _SHOWN} more."] * (len(problems) > _SHOWN)
    text = "\n- ".join([f"it has {len(problems)} problems.", *lines]) if lines[1:] else lines[0]
    if with_flags:
        flags = " ".join(dict.fromkeys(problem.typed for problem in problems))
        text += "\n" if lines[1:] else " "
        text += "".join(f"{effect} " for flag, effect in _EFFECTS.items() if flag in flags)
        text += f"To read it, add these flags, or the arguments of those names: {flags}"
    raise ValueError(text)
