"""The dense level: a Huffman code on the byte of each value that has slack, and bit planes for the rest."""
