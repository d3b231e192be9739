"""The mixed-radix FFT core, which runs between a loader and a storer."""
