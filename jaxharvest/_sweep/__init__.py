"""Patching sweeps: the effect on a metric of replacing each slice of a site."""

from .api import sweep
from .blindness.guards import check_continuous, check_differentiable, unmasks
from .blindness.paths import SitePaths
from .blindness.switches import Switching, are_slight
from .experiment import Experiment, MetricCall, SweptSite, tracing_metric
from .runs import Compiler
