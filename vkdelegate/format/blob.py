"""The delegate blob: the plain graph as it is stored in a .pte."""

from vkdelegate.format.blob_reader import read_graph
from vkdelegate.format.blob_writer import write_graph

__all__ = ["BACKEND_ID", "read_graph", "write_graph"]

BACKEND_ID = "VkDelegateBackend"
