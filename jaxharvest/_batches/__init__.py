"""What `collect` and `accumulate` share: reaping each of many batches, in step with other hosts."""

from .reaping import END, BatchReaper, length_of, no_batches, wait_for
from .team import Team
