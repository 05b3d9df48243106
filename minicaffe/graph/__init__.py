"""A net's wiring and shapes, worked out without arrays."""

from minicaffe.graph.graph import Graph
from minicaffe.graph.node import Node

__all__ = ["Graph", "Node"]
