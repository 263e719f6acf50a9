"""Linear layers on quantized and losslessly compressed weights."""
