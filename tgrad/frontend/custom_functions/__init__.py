"""Traces an `autograd.Function`: its forward is recorded as any code is, and its backward becomes the derivative."""
