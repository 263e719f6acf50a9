"""The fast level: three bits an exponent, from a window that each block picks."""
