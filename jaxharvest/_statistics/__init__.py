"""Running statistics of sites over a data set."""

from .accumulating import accumulate
from .histograms import histogram
from .moments import covariance, mean, sum, variance
from .ranks import maximum, minimum, top_k
from .statistic import Statistic
