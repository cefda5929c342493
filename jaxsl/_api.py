"""Where each public name of `jaxsl` is defined."""

from jaxsl.io.load import load_instance
from jaxsl.io.potentials import load_potential, save_potential
from jaxsl.models.designed import designed_potential
from jaxsl.models.diluted import Diluted
from jaxsl.models.factor import Factor
from jaxsl.models.factors import CrossEntropy, ErrorCount, LogBarrier, Margin, Potential, Window
from jaxsl.models.instance import Instance, Teacher
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.models.priors import Binary, Spherical
from jaxsl.models.random import random_instance
from jaxsl.runs.result import Result, load_result
from jaxsl.runs.sample import refine, sample
from jaxsl.sampling.marginals import amp
from jaxsl.sampling.methods import anneal, hmc, localize
from jaxsl.sampling.schedule import TunedSchedule, UniformSchedule
