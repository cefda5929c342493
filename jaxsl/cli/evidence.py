"""`jaxsl evidence`."""

from typing import Annotated

import jaxsl
from jaxsl.cli.instance import DataFile, Offsets, RandomFlags, instance_of, keys_of
from jaxsl.cli.options import AsJson, ModelFlags, TeacherFlags, option, with_flag_groups
from jaxsl.cli.output import finish
from jaxsl.cli.reading import FileFlags


@with_flag_groups
def evidence(
    *,
    file: DataFile = None,
    model: ModelFlags,
    reading: FileFlags,
    random: RandomFlags,
    labels: TeacherFlags,
    offsets: Offsets = None,
    seed: Annotated[int, option("Run", "Seeds the run, and a random instance.")] = 0,
    effort: Annotated[float, option("Run", "Four times as much halves the error.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Estimate log Z of one instance, with its error: count solutions, or compare models."""
    from jaxsl.models.inferred import is_likelihood
    from jaxsl.report.summary import notes_on

    (instance_key, run_key), built = keys_of(seed), model.build()
    instance = instance_of(instance_key, file, reading, random, labels, offsets, built)
    found = jaxsl.evidence(run_key, built, instance, effort)
    likelihood = built.channel is not None or is_likelihood(built.factor)
    first = {"log_evidence": found.log_evidence} if likelihood else {}
    fields = {"model": repr(built), "n": instance.n, "m": instance.m} | first | vars(found)
    rows = [*fields.items(), *(("note", note) for note in notes_on(instance))]
    text = "\n".join(f"{name:<14}{value}" for name, value in rows)
    finish(text, fields | {"notes": notes_on(instance), "seed": seed}, as_json, found.converged)
