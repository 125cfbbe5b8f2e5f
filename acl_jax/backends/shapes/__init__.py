"""Each family's geometry in the terms of its kernels, which all back ends share."""
