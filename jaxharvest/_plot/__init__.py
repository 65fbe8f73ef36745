"""Pictures. `canvas`, `grids` and `circuits` import matplotlib, so are imported on use."""

from .api import attention, circuit, heatmap
