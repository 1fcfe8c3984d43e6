"""The MLP's and the head's matmuls in FP8: e4m3 for inputs, weights and activations, and e5m2 for gradients.

Every scale comes from a bound on its tensor that the same pass finds, by the Cauchy-Schwarz inequality where a matmul
has yet to make the tensor. So no scale is carried from step to step, and a jump of any size moves the scales with it.
"""
