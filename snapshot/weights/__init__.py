"""Tensors behind one interface, whether they are live or in a file. No other package tells the frameworks apart."""
