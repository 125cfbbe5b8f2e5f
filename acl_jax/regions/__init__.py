"""The region compiler: joins operators, and the steps between them, into few custom calls."""
