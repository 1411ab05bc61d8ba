"""`quantize`: write a model in 8 bits for ONNX Runtime. Start with quantize.py; docs/quantize.md has the method."""
