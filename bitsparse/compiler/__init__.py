"""`bitsparse.compile`: kernels stand in for the pieces of a traced model that they provably compute.

A call goes down this list:

    models      the compiled model, whose calls go to its runner
    runner      one model's arena, messages and replay
    tracing     has torch.compile's tracer read the user's code, and guard the Python values that it depends on
    classes     guards the attributes of classes, which that tracer does not
    operations  finds the ATen operations behind each node of the graph, and the tensors that something changes
    canonical   turns those operations into `terms`, in which equal mathematics is spelled alike
    patterns    recognises the pieces in those terms
    rewriting   puts the stand-ins of `bitsparse.blocks` in their place
    programs    makes the result ready to run, with the `segments` between the stand-ins compiled by Inductor
    replay      decides when a pass runs as CUDA `graphs`, whose gradients lie in `flat` buffers

`reporting` and `verifying` tell the user what came of it.
"""
