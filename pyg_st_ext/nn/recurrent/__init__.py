"""The GRU and the LSTM over any convolution."""
