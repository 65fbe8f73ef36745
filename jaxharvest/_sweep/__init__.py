"""Patching sweeps: the effect on a metric of replacing each slice of a site."""

from .api import sweep
from .experiment import Experiment, MetricCall, SweptSite, tracing_metric
from .guards import check_continuous, check_differentiable, unmasks
from .paths import SitePaths
from .runs import Compiler
from .switches import Switching, are_slight
