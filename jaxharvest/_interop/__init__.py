"""Adapters to libraries of bijections. Each module imports its library, so is imported on use."""

from .adapters import adapter
