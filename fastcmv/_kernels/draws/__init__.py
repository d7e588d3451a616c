"""The laws that ``rng`` draws from, each as a kernel that serves up to 64 particles at once.

    batch       says who wants a draw, and serves particles that ask one at a time
    rejection   keeps the list of those whose attempts have failed so far
    continuous  has the laws of real numbers
    counts      has those of whole numbers

A draw depends only on its address and its arguments, never on who else is in the batch. So no
multiply and add are fused here unless the code says so: a vector loop might fuse other pairs than
its scalar remainder does.
"""
