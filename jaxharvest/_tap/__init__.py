"""`tap`: a pass over a traced program that turns its scopes into sites."""

from .api import tap
from .views import view
