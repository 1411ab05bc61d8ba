"""`outliers`, `attention` and `Monitor`: measure outliers and sinks."""
