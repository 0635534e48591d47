"""The file formats, and the plain graph that both the exporter and the runtime speak."""
