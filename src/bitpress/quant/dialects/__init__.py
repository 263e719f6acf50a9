"""How each producer names and lays out quantized tensors. A module's `find` claims its layers."""
