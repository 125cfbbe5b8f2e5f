"""Descriptions of tensors: shapes, layouts, quantization and views. Nothing here runs a kernel."""
